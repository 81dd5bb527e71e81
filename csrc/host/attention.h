// The arguments of paged attention, in the order in which ops/attention/cpp.py packs them.
#pragma once

#include "simd.h"

struct Cache {
  Tensor data;
  Int block_stride, slot_stride, head_stride, size;

  Tensor at(Int block, Int slot, Int head) const {
    return data + (block * block_stride + slot * slot_stride + head * head_stride);
  }
};

struct Attention {
  Cache keys, values;
  Int block_size, num_kv_heads;
  double scale, soft_cap;
  Int window;
  Tensor sinks, k_scale, v_scale;
  Tensor block_table;
  Int block_table_stride;
  Tensor query_start_loc, seq_lens;
  Int num_reqs;
  Tensor ancestors;
  Int ancestors_stride, causal;
  Tensor query;
  Int query_stride, query_head_stride;
  Tensor out;
  Int out_stride, out_head_stride, num_heads;
  Tensor lse;
  Int lse_stride, suffix_only;

  Int group() const { return num_heads / num_kv_heads; }
};

struct Request {
  Int index, start, num_rows, prefix;

  Request(const Attention& a, Int req) : index(req), start(a.query_start_loc[req]) {
    num_rows = a.query_start_loc[req + 1] - start;
    prefix = a.seq_lens[req] - num_rows;
    if (prefix < 0) num_rows = 0;
  }
  Int num_vectors(const Attention& a) const { return ceil_div(num_rows * a.group(), kLanes); }

  Word ancestor_word(const Attention& a, Int row, Int word) const {
    return a.ancestors[(start + row) * a.ancestors_stride + word];
  }
  Int position(const Attention& a, Int key) const {
    if (key < prefix || !a.ancestors) return key;
    Int count = 0;
    for (Int word = 0; word <= (key - prefix) / 32; ++word) {
      count += __builtin_popcount(ancestor_word(a, key - prefix, word));
    }
    return prefix + count - 1;
  }
  // One past the last key that a query vector can see.
  Int end(const Attention& a, Int vector) const {
    if (!a.causal && !a.ancestors) return prefix + num_rows;
    return prefix + std::min(num_rows, ceil_div((vector + 1) * kLanes, a.group()));
  }
};
