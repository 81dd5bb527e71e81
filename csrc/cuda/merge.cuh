// Merges the splits of each split request by their log-sum-exps.
#pragma once

#include "arguments.cuh"

namespace ddtree {

constexpr int kMergeWarps = 8;
constexpr int kMergeColumns = 64;  // a warp takes this much of a row, from 4 splits at a time

template <Dtype T>
__device__ __forceinline__ void merge_columns(const Arguments& args, Splits splits, int query_start,
                                              int token, int head, int first_column) {
  const int64_t first_row = args.partial_row(splits.first_partial, token, head);
  const int64_t split_stride = args.partial_row(1, 0, 0);
  float highest = kLowestScore;
  for (int split = lane_id(); split < splits.count; split += 32) {
    highest = fmaxf(highest, args.partial_lse[first_row + split * split_stride]);
  }
  highest = max_lanes<1, 32>(highest);

  const int column = first_column + lane_id() % 8 * 8;
  float sum = 0.0f, out[8] = {};
#pragma unroll 4
  for (int split = lane_id() / 8; split < splits.count; split += 4) {
    const int64_t row = first_row + split * split_stride;
    const float weight = ptx::exp2(args.partial_lse[row] - highest);
    const uint4 chunk =
        *reinterpret_cast<const uint4*>(args.partial_out + 2 * (row * args.value_size + column));
    const uint32_t pairs[4] = {chunk.x, chunk.y, chunk.z, chunk.w};
    sum += weight;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      out[i] += weight * ptx::to_float<T>(static_cast<uint16_t>(pairs[i / 2] >> i % 2 * 16));
    }
  }
  sum = sum_lanes<8, 32>(sum);
  const float factor = sum == 0.0f ? 0.0f : ptx::reciprocal(sum);
#pragma unroll
  for (int i = 0; i < 8; ++i) out[i] = sum_lanes<8, 32>(out[i]) * factor;

  if (lane_id() < 8) {
    *reinterpret_cast<uint4*>(row_address(args.out, query_start + token, head) + 2 * column) = {
        ptx::pack<T>(out[0], out[1]), ptx::pack<T>(out[2], out[3]), ptx::pack<T>(out[4], out[5]),
        ptx::pack<T>(out[6], out[7])};
  }
  if (args.lse && lane_id() == 0 && first_column == 0) {
    args.lse[head * args.lse_stride + query_start + token] = (highest + ptx::log2(sum)) * kLn2;
  }
}

// blockIdx.y is the request.
template <Dtype T>
__global__ void __launch_bounds__(32 * kMergeWarps, 4)
    merge(const __grid_constant__ Arguments args) {
  const Splits splits = args.splits[blockIdx.y];
  const int start = args.query_start_loc[blockIdx.y];
  const int num_queries = min(args.query_start_loc[blockIdx.y + 1] - start, args.max_query_len);
  if (splits.count == 1) return;
  const int row_items = args.value_size / kMergeColumns;
  for (int item = blockIdx.x * kMergeWarps + threadIdx.x / 32;
       item < num_queries * args.num_heads * row_items; item += gridDim.x * kMergeWarps) {
    const int row = item / row_items;
    merge_columns<T>(args, splits, start, row / args.num_heads, row % args.num_heads,
                     item % row_items * kMergeColumns);
  }
}

}  // namespace ddtree
