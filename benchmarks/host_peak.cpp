// The fastest that this CPU can multiply and add, and read: the two floors of a kernel.
#include "simd.h"

// Read and written so that the compiler can neither predict the work nor drop it.
static volatile float source = 0, sink;

template <bool kPairs>
static Int multiply_adds(Int rounds) {
  constexpr Int kSums = kLanes == 16 ? 16 : 12;  // all in registers, and enough to hide latency
#pragma omp parallel
  {
    Floats sums[kSums], factor = splat(source);
    UNROLL for (Int j = 0; j < kSums; ++j) sums[j] = splat(source + j);
    for (Int i = 0; i < rounds; ++i) {
      UNROLL for (Int j = 0; j < kSums; ++j) {
        sums[j] = kPairs ? pair_dot(sums[j], Words(factor), 0) : sums[j] * factor + 1.f;
      }
    }
    UNROLL for (Int j = 1; j < kSums; ++j) sums[0] += sums[j];
    sink = sum_lanes(sums[0]);
  }
  return rounds * kSums * kLanes * (kPairs ? 2 : 1) * omp_get_max_threads();
}

// Returns how many multiply-adds it did.
extern "C" Int multiply(int bf16) {
  return bf16 && kHasPairDot ? multiply_adds<kHasPairDot>(1 << 18) : multiply_adds<false>(1 << 18);
}

extern "C" void read_all(const char* data, Int num_bytes) {
#pragma omp parallel
  {
    const Share share(num_bytes / sizeof(Words));
    Words bits = {};
    for (Int i = share.first; i < share.last; ++i) bits |= read<Words>(data + i * sizeof(Words));
    sink = sum_lanes(Floats(bits));
  }
}
