// Warp-wide instructions, with the fragment layouts of the PTX manual.
// test_emulator.py checks those against CUTLASS's tables.
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "simt.h"

using simt::Lane;

namespace {

// Shared memory serves 8 lanes' 16 bytes in one cycle if they are in different banks.
void count_conflicts(const Lane* lanes) {
  ++simt_counters.fragment_loads;
  for (int first = 0; first < 32; first += 8) {
    int hits[8] = {};
    for (int lane = first; lane < first + 8; ++lane) {
      ++hits[reinterpret_cast<uintptr_t>(lanes[lane].address) / 16 % 8];
    }
    simt_counters.bank_conflicts += *std::max_element(hits, hits + 8) - 1;
  }
}

template <bool kBf16>
float to_float(uint16_t bits) {
  if (kBf16) return std::bit_cast<float>(uint32_t{bits} << 16);
  static const float* const table = [] {
    static float values[1 << 16];
    for (int i = 0; i < 1 << 16; ++i) values[i] = std::bit_cast<_Float16>(uint16_t(i));
    return values;
  }();
  return table[bits];
}

template <bool kBf16>
void mma(Lane* lanes) {
  float a[16][16], b[16][8], c[16][8] = {};
  for (int lane = 0; lane < 32; ++lane) {
    const int quad = lane / 4, pair = lane % 4 * 2;
    for (int i = 0; i < 8; ++i) {
      a[quad + (i & 2) * 4][pair + i % 2 + (i & 4) * 2] =
          to_float<kBf16>(lanes[lane].a[i / 2] >> i % 2 * 16);
    }
    for (int i = 0; i < 4; ++i) {
      b[pair + i % 2 + (i & 2) * 4][quad] = to_float<kBf16>(lanes[lane].b[i / 2] >> i % 2 * 16);
    }
  }
  for (int m = 0; m < 16; ++m) {
    for (int k = 0; k < 16; ++k) {
      for (int n = 0; n < 8; ++n) c[m][n] += a[m][k] * b[k][n];
    }
  }
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < 4; ++i) lanes[lane].c[i] += c[lane / 4 + (i & 2) * 4][lane % 4 * 2 + i % 2];
  }
  ++simt_counters.mmas;
}

}  // namespace

void simt_shuffle(Lane* lanes) {
  for (int lane = 0; lane < 32; ++lane) lanes[lane].result[0] = lanes[lanes[lane].b[0] % 32].a[0];
}

void simt_any(Lane* lanes) {
  const bool any = std::any_of(lanes, lanes + 32, [](const Lane& lane) { return lane.a[0]; });
  for (int lane = 0; lane < 32; ++lane) lanes[lane].result[0] = any;
}

// For both loads, each lane has already read the 16 bytes at its address into `a`.
void simt_load_fragment(Lane* lanes) { count_conflicts(lanes); }

void simt_ldmatrix_x4_trans(Lane* lanes) {
  count_conflicts(lanes);
  for (int lane = 0; lane < 32; ++lane) {
    for (int matrix = 0; matrix < 4; ++matrix) {
      const int row = 8 * matrix + lane % 4 * 2, column = lane / 4;
      const auto at = [&](int r) { return lanes[r].a[column / 2] >> column % 2 * 16 & 0xffff; };
      lanes[lane].result[matrix] = at(row) | at(row + 1) << 16;
    }
  }
}

void simt_mma_f16(Lane* lanes) { mma<false>(lanes); }
void simt_mma_bf16(Lane* lanes) { mma<true>(lanes); }

float simt_to_float(uint16_t bits, bool bf16) {
  return bf16 ? to_float<true>(bits) : to_float<false>(bits);
}

uint16_t simt_round(float value, bool bf16) {
  if (std::isnan(value)) return 0x7fff;
  if (!bf16) return std::bit_cast<uint16_t>(static_cast<_Float16>(value));
  const uint32_t bits = std::bit_cast<uint32_t>(value);
  return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
