// The attention kernel: one block takes a tile of rows through one split of a request's keys.
#pragma once

#include "warp_rows.cuh"

namespace ddtree {

template <class Tile, Dtype T, bool kFp8>
__global__ void __launch_bounds__(Tile::kThreads, Tile::kBlocksPerSm)
    attend(const __grid_constant__ Arguments args) {
  using Layout = SharedLayout<Tile, kFp8>;
  Work& work = *reinterpret_cast<Work*>(ptx::shared_memory() + Layout::kWork);
  if (threadIdx.x < 32) find_work(args, Tile::kRows, work);
  ptx::sync_block();
  if (work.first_row >= work.end_row) return;

  // All stages but the one being read are in flight.
  const int ahead = args.stages - 1;
  KvLoader<Tile, T, kFp8> loader(args, work);
#pragma unroll 1
  for (int stage = 0; stage < ahead; ++stage) {
    loader.fetch(work.first_key + stage * kTileKeys, stage);
  }
  WarpRows<Tile, T, kFp8> rows(args, work);

  int stage = 0;
#pragma unroll 1
  for (int key = work.first_key; key < work.end_key; key += kTileKeys) {
    loader.wait();
    ptx::sync_block();  // this tile has landed, and every warp has left the last one
    loader.fetch(key + ahead * kTileKeys, stage == 0 ? ahead : stage - 1);
    if constexpr (kFp8) {
      loader.widen_stage(stage);
      ptx::sync_block();  // the widened tile is whole
    }
    if (rows.has_rows()) rows.attend(kFp8 ? Layout::kWidened : loader.stage_offset(stage), key);
    stage = stage == ahead ? 0 : stage + 1;
  }
  if (rows.has_rows()) rows.store();
}

}  // namespace ddtree
