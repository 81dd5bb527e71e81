// Tile shapes, and what each needs of shared memory.
#pragma once

namespace ddtree {

constexpr int kTileKeys = 32;    // so that a row's mask for a tile is one word
constexpr int kChunkBytes = 16;  // what a thread copies at once
constexpr int kMinStages = 2, kMaxStages = 4;
constexpr int kWorkBytes = 128;  // room for a block's `Work`

// A block has 4 x `DimWarps` warps. Each keeps the queries and outputs of `Slabs` x 16 rows in
// registers; with `DimWarps` = 2, only every other run of 32 columns of them.
template <int HeadSize, int ValueSize, int Slabs, int DimWarps, int BlocksPerSm>
struct Tile {
  static constexpr int kHeadSize = HeadSize, kValueSize = ValueSize;
  static constexpr int kSlabs = Slabs, kDimWarps = DimWarps, kBlocksPerSm = BlocksPerSm;
  static constexpr int kWarpRows = 16 * Slabs, kRows = 4 * kWarpRows;
  static constexpr int kThreads = 4 * DimWarps * 32;
  static constexpr int kStepKeys = kTileKeys / Slabs;  // scored at once, in 16 registers

  // An entry is a key followed by its value. In MLA the value is the start of the key.
  static constexpr bool kValuesInKeys = HeadSize != ValueSize;
  static constexpr int kValueStart = kValuesInKeys ? 0 : HeadSize;
  static constexpr int kEntrySize = kValuesInKeys ? HeadSize : HeadSize + ValueSize;
  static constexpr int kEntryBytes = 2 * kEntrySize;
  static_assert(kEntryBytes % 128 == 0, "the swizzle permutes chunks within 128 bytes");
};

using Gqa64 = Tile<64, 64, 1, 1, 4>;
using Gqa128 = Tile<128, 128, 1, 1, 2>;
using Gqa128Tall = Tile<128, 128, 2, 1, 2>;  // half the shared-memory reads for each MMA
using Mla = Tile<576, 512, 1, 2, 1>;

// Byte offsets in shared memory. The stages come last because the device decides their number.
template <class Tile, bool kFp8>
struct SharedLayout {
  static constexpr int kTileBytes = kTileKeys * Tile::kEntryBytes;
  static constexpr int kStageBytes = kFp8 ? kTileBytes / 2 : kTileBytes;

  static constexpr int kWork = 0;
  static constexpr int kExchange = kWork + kWorkBytes;  // partial scores, 16 floats a thread
  static constexpr int kWidened = kExchange + (Tile::kDimWarps > 1 ? Tile::kThreads * 64 : 0);
  static constexpr int kStages = kWidened + (kFp8 ? kTileBytes : 0);
};

}  // namespace ddtree
