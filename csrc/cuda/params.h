// What the torch binding and the kernels share. Plain C++, with no CUDA or torch headers.
#pragma once

#include <cstdint>

namespace ddtree {

enum class Dtype { kFloat16, kBFloat16 };
enum class CacheFormat { kSameAsQuery, kE4M3, kE5M2 };

// Strides are in bytes. They and the address are multiples of 16.
struct Rows {
  char* data;
  int64_t token_stride, head_stride;
};

// Strides are in 16 bytes, so each term of an offset is one 32 x 32 to 64-bit multiplication.
struct Cache {
  const char* data;
  uint32_t block_stride, token_stride, head_stride;
};

// One call. ops/attention/inputs.py defines the fields; absent ones are null or 0.
struct Problem {
  Rows query, out;
  Cache keys, values;
  const int32_t *block_table, *query_start_loc, *seq_lens;
  const uint32_t* ancestors;
  float* lse;
  const void* sinks;
  const float *k_scale, *v_scale;
  int64_t block_table_stride, ancestors_stride, lse_stride;
  int num_reqs, num_heads, num_kv_heads, head_size, value_size;
  int block_size, max_num_blocks, max_query_len, num_words, window;
  float scale, soft_cap;
  Dtype dtype;
  CacheFormat format;
  bool causal, suffix_only, float_sinks;
};

// How a problem is spread over a device. It depends on shapes alone, so a graph can replay it.
struct Plan {
  int tile_rows, row_tiles;  // a row is one (query token, head of the group)
  int stages, shared_bytes;
  int split_slots;  // KV splits that the requests share; 1 means that none is split
  int num_sms;
  int64_t workspace_bytes;
};

// Both throw std::runtime_error. `device` must be the current one at the launch.
Plan make_plan(const Problem& problem, int device);
void launch(const Problem& problem, const Plan& plan, void* workspace, void* stream);

}  // namespace ddtree
