// Brings tiles of keys and values from the paged cache into shared memory.
#pragma once

#include "schedule.cuh"

namespace ddtree {

// A lane's place in a 16-bit tile. Chunks are permuted within each 128 bytes, so that neither
// 8 keys x 1 chunk (values) nor 2 keys x 4 chunks (keys) meet in a bank.
template <class Tile>
class TileCursor {
 public:
  // `tile` is a multiple of 128 bytes.
  __device__ TileCursor(int tile, int key, int chunk) {
    const int swizzle = (key & 1) << 2 | (key >> 1 & 3);
    offset_ = tile + key * Tile::kEntryBytes + (chunk ^ swizzle) * kChunkBytes;
  }

  // `keys` is a multiple of 8, and the low 3 bits of `chunks` are clear in the lane's own chunk.
  // With constants, most of this folds into the instruction's immediate offset.
  __device__ char* at(int keys, int chunks) const {
    return ptx::shared_memory() + (offset_ ^ (chunks & 7) * kChunkBytes) +
           (keys * Tile::kEntryBytes + (chunks & ~7) * kChunkBytes);
  }

 private:
  int offset_;
};

// Turns 4 fp8 numbers into 4 of T, exactly: move the fields into place, then fix the exponent's
// bias by a multiplication. It needs no fp8 hardware. NaN and infinity come out finite.
template <Dtype T>
__device__ __forceinline__ uint2 widen(uint32_t bytes, CacheFormat format) {
  constexpr int kExponentBits = T == Dtype::kFloat16 ? 5 : 8, kBias = (1 << kExponentBits) / 2 - 1;
  const bool e4m3 = format == CacheFormat::kE4M3;
  const int shift = kExponentBits - (e4m3 ? 4 : 5);
  const uint32_t factor = ((2u * kBias - (e4m3 ? 7 : 15)) << (15 - kExponentBits)) * 0x10001u;
  const auto convert = [&](uint32_t pair) {
    return ptx::multiply_pairs<T>((pair & 0x80008000u) | (pair & 0x7f007f00u) >> shift, factor);
  };
  return {convert(__byte_perm(bytes, 0, 0x1404)), convert(__byte_perm(bytes, 0, 0x3424))};
}

// Eight threads copy a key, 128 adjacent bytes at a time. Pages are looked up one tile ahead,
// so that a copy never waits for the block table.
template <class Tile, Dtype T, bool kFp8>
class KvLoader {
 public:
  __device__ KvLoader(const Arguments& args, const Work& work) : args_(args), work_(work) {
    look_up(work.first_key);
  }

  // Starts copying the next tile, whose first key is `tile_key`, as one group. Keys past the
  // end become zeros: unused cache may hold NaN, which a weight of 0 would not cancel.
  __device__ void fetch(int tile_key, int stage) {
    if (tile_key < work_.end_key) {
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        const uint32_t token = args_.page.remainder(tile_key + key_of(pass));
        copy(args_.keys, token, pass, stage, 0);
        if constexpr (!Tile::kValuesInKeys) copy(args_.values, token, pass, stage, kChunks);
      }
      look_up(tile_key + kTileKeys);
    }
    ptx::commit_copies();
  }

  // Waits for this thread's part of the oldest tile in flight.
  __device__ void wait() const {
    static_assert(kMinStages == 2 && kMaxStages == 4);
    if (args_.stages == 2) {
      ptx::wait_copies<0>();
    } else if (args_.stages == 3) {
      ptx::wait_copies<1>();
    } else {
      ptx::wait_copies<2>();
    }
  }

  // Converts an fp8 stage to a 16-bit tile, once for all the warps that will read it.
  __device__ void widen_stage(int stage) const {
    // Half of the threads write their odd chunk first, so that eight cover all the banks.
    const int odd = own_chunk() / 4;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const TileCursor<Tile> first(Layout::kWidened, key_of(pass), 2 * own_chunk() + odd);
      const TileCursor<Tile> second(Layout::kWidened, key_of(pass), 2 * own_chunk() + 1 - odd);
#pragma unroll
      for (int chunk = 0; chunk < kEntryChunks; chunk += 8) {
        if (!has_chunk(chunk, kEntryChunks)) continue;
        const uint4 raw = *reinterpret_cast<const uint4*>(staged(stage, pass, chunk));
        store_widened(first.at(0, 2 * chunk), odd ? raw.z : raw.x, odd ? raw.w : raw.y);
        store_widened(second.at(0, 2 * chunk), odd ? raw.x : raw.z, odd ? raw.y : raw.w);
      }
    }
  }

  static __device__ int stage_offset(int stage) {
    return Layout::kStages + stage * Layout::kStageBytes;
  }

 private:
  using Layout = SharedLayout<Tile, kFp8>;
  static constexpr int kPassKeys = Tile::kThreads / 8, kPasses = kTileKeys / kPassKeys;
  static constexpr int kChunkSize = kFp8 ? 16 : 8;
  static constexpr int kChunks = Tile::kHeadSize / kChunkSize;
  static constexpr int kEntryChunks = Tile::kEntrySize / kChunkSize;

  static __device__ int own_chunk() { return threadIdx.x % 8; }
  static __device__ int key_of(int pass) { return pass * kPassKeys + threadIdx.x / 8; }
  // Of the 8 chunks from `first` on. The first test is a constant, and rarely false.
  static __device__ bool has_chunk(int first, int count) {
    return first + 8 <= count || first + own_chunk() < count;
  }

  // Where this thread's chunk goes. No MMA reads an fp8 stage, so it needs no swizzle.
  static __device__ char* staged(int stage, int pass, int chunk) {
    if constexpr (kFp8) {
      return ptx::shared_memory() + stage_offset(stage) +
             (key_of(pass) * kEntryChunks + chunk + own_chunk()) * kChunkBytes;
    } else {
      return TileCursor<Tile>(stage_offset(stage), key_of(0), own_chunk())
          .at(pass * kPassKeys, chunk);
    }
  }

  __device__ void look_up(int tile_key) {
    const int32_t* table = args_.block_table + work_.request * args_.block_table_stride;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int key = tile_key + key_of(pass);
      pages_[pass] = key < work_.end_key ? table[args_.page.quotient(key)] : -1;
    }
  }

  __device__ void copy(const Cache& cache, uint32_t token, int pass, int stage, int first) const {
    const uint32_t page = max(pages_[pass], 0), head = work_.kv_head;
    const uint64_t offset = uint64_t{head} * cache.head_stride + own_chunk() +
                            uint64_t{page} * cache.block_stride +
                            uint64_t{token} * cache.token_stride;
    const char* source = cache.data + offset * kChunkBytes;
#pragma unroll
    for (int chunk = 0; chunk < kChunks; chunk += 8) {
      if (!has_chunk(chunk, kChunks)) continue;
      ptx::copy_async(staged(stage, pass, first + chunk), source + chunk * kChunkBytes,
                      pages_[pass] >= 0);
    }
  }

  __device__ void store_widened(char* target, uint32_t low, uint32_t high) const {
    const uint2 a = widen<T>(low, args_.format), b = widen<T>(high, args_.format);
    *reinterpret_cast<uint4*>(target) = {a.x, a.y, b.x, b.y};
  }

  const Arguments& args_;
  const Work& work_;
  int pages_[kPasses];  // -1 past the end
};

}  // namespace ddtree
