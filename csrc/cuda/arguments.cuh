// The kernels' one argument, and the arithmetic that they share.
#pragma once

#include <cmath>

#include "params.h"
#include "ptx.cuh"

namespace ddtree {

constexpr float kLog2E = 1.4426950408889634f, kLn2 = 0.6931471805599453f;
constexpr float kLowestScore = -1e30f;  // a finite start for maxima: -inf - -inf would be NaN

// Division of a non-negative int by a constant, as one multiplication.
struct Divisor {
  explicit Divisor(int divisor) : value(divisor) {
    while ((int64_t{1} << (shift - 31)) < divisor) ++shift;
    multiplier = static_cast<uint32_t>(((uint64_t{1} << shift) + divisor - 1) / divisor);
  }
  __device__ int quotient(int n) const {
    return static_cast<int>(uint64_t{static_cast<uint32_t>(n)} * multiplier >> shift);
  }
  __device__ int remainder(int n) const { return n - quotient(n) * value; }

  int value, shift = 31;
  uint32_t multiplier;
};

// Where a request's partial results are. A request with one split has none.
struct Splits {
  int first_partial, count;
};

struct Arguments : Problem {
  Divisor page, group;
  int row_tiles, stages, split_slots;
  // The workspace, unused if `split_slots` is 1.
  char* partial_out;   // [split_slots, max_query_len, num_heads, value_size] in the query's dtype
  float* partial_lse;  // [split_slots, max_query_len, num_heads], base 2
  Splits* splits;      // [num_reqs]

  __device__ int64_t partial_row(int partial, int token, int head) const {
    return (static_cast<int64_t>(partial) * max_query_len + token) * num_heads + head;
  }
};

__device__ __forceinline__ int lane_id() { return threadIdx.x % 32; }

__device__ __forceinline__ char* row_address(const Rows& rows, int token, int head) {
  return rows.data + token * rows.token_stride + head * rows.head_stride;
}

// Reductions over the lanes that differ only in the bits from `kFirst` up to, not with, `kEnd`.
template <int kFirst, int kEnd, class T>
__device__ __forceinline__ T sum_lanes(T value) {
#pragma unroll
  for (int bit = kFirst; bit < kEnd; bit *= 2) value += ptx::shuffle_xor(value, bit);
  return value;
}

template <int kFirst, int kEnd>
__device__ __forceinline__ float max_lanes(float value) {
#pragma unroll
  for (int bit = kFirst; bit < kEnd; bit *= 2) value = fmaxf(value, ptx::shuffle_xor(value, bit));
  return value;
}

}  // namespace ddtree
