// Vectors of the widest kind that the compiler flags allow, and tensors as Python passes them.
#pragma once

#include <omp.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <utility>
#include <vector>

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

using Int = int64_t;
using Word = uint32_t;  // a float's bits, or two bf16

#if defined(__AVX512F__)
constexpr Int kLanes = 16;
#elif defined(__AVX2__)
constexpr Int kLanes = 8;
#else
constexpr Int kLanes = 4;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = Word __attribute__((vector_size(4 * kLanes)));
using Shorts = uint16_t __attribute__((vector_size(2 * kLanes)));

constexpr float kLog2E = 1.4426950408889634f;
constexpr float kLn2 = 0.6931471805599453f;

constexpr Int ceil_div(Int a, Int b) { return (a + b - 1) / b; }

template <class T>
INLINE T read(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
INLINE void write(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

INLINE Floats splat(float x) { return x - Floats{}; }
INLINE Floats max(Floats a, Floats b) { return b > a ? b : a; }  // ignores a NaN in b

INLINE Ints lane_ids() {
  static constexpr int32_t ids[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return read<Ints>(ids);
}

INLINE float sum_lanes(Floats x) {
  float total = 0;
  for (Int i = 0; i < kLanes; ++i) total += x[i];
  return total;
}

INLINE float max_lanes(Floats x) {
  float best = x[0];
  for (Int i = 1; i < kLanes; ++i) best = std::max(best, x[i]);
  return best;
}

template <Int kFirst, size_t... kLane>
INLINE Floats interleave(Floats a, Floats b, std::index_sequence<kLane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, kFirst + kLane / 2 + kLane % 2 * kLanes...);
#else
  return __builtin_shuffle(a, b, Ints{kFirst + kLane / 2 + kLane % 2 * kLanes...});
#endif
}

INLINE void transpose(Floats (&rows)[kLanes]) {
  constexpr auto lanes = std::make_index_sequence<kLanes>();
  UNROLL for (Int round = 0; round < __builtin_ctz(kLanes); ++round) {
    Floats mixed[kLanes];
    UNROLL for (Int i = 0; i < kLanes / 2; ++i) {
      mixed[2 * i] = interleave<0>(rows[i], rows[kLanes / 2 + i], lanes);
      mixed[2 * i + 1] = interleave<kLanes / 2>(rows[i], rows[kLanes / 2 + i], lanes);
    }
    UNROLL for (Int i = 0; i < kLanes; ++i) rows[i] = mixed[i];
  }
}

// Bit i is set if a[i] >= b.
INLINE unsigned at_least(Floats a, float b) {
#if defined(__AVX512F__)
  return _mm512_cmp_ps_mask(a, splat(b), _CMP_GE_OQ);
#elif defined(__AVX2__)
  return _mm256_movemask_ps(_mm256_cmp_ps(a, splat(b), _CMP_GE_OQ));
#else
  unsigned bits = 0;
  for (Int i = 0; i < kLanes; ++i) bits |= unsigned(a[i] >= b) << i;
  return bits;
#endif
}

INLINE Floats nearest_integer(Floats x) { return (x + 0x1.8p23f) - 0x1.8p23f; }

// 2^n for an integer n of at most 127. Tiny results are 0, which keeps slow subnormals away.
INLINE Floats power_of_two(Floats n) {
  return n > -90.f ? Floats(Words(n + (0x1.8p23f + 127)) << 23) : Floats{};
}

// 2^(x - shift) for an integer shift, which changes the result's exponent and no other bit.
INLINE Floats exp2_shifted(Floats x, Floats shift = Floats{}) {
  const Floats whole = nearest_integer(x), f = x - whole;
  Floats p = splat(1.5252734e-5f);  // the Taylor series of 2^f
  for (float c : {1.5403530e-4f, 1.3333558e-3f, 9.6181291e-3f, 5.5504109e-2f, 0.24022651f, kLn2}) {
    p = p * f + c;
  }
  return x == -INFINITY ? Floats{} : (p * f + 1.f) * power_of_two(whole - shift);
}

INLINE Floats sigmoid(Floats x) {
  x *= -kLog2E;
  return 1.f / (1.f + exp2_shifted(x > 80.f ? splat(80.f) : x));
}

INLINE Words widen(Shorts x) {
#if defined(__AVX512F__)
  return Words(_mm512_cvtepu16_epi32(__m256i(x)));
#elif defined(__AVX2__)
  return Words(_mm256_cvtepu16_epi32(__m128i(x)));
#else
  return __builtin_convertvector(x, Words);
#endif
}

INLINE Words widen_bytes(const void* from) {
#if defined(__AVX512F__)
  return Words(_mm512_cvtepu8_epi32(read<__m128i>(from)));
#else
  using Bytes = uint8_t __attribute__((vector_size(kLanes)));
  return __builtin_convertvector(read<Bytes>(from), Words);
#endif
}

INLINE Shorts narrow(Words x) { return __builtin_convertvector(x, Shorts); }

INLINE Shorts to_bf16(Floats x) {
  const Words bits = Words(x);
  return narrow((x == x ? bits + 0x7fff + (bits >> 16 & 1) : bits | 0x400000) >> 16);
}

INLINE Floats from_fp16(Words half) {
  const Words rest = (half & 0x7fff) << 13;
  const Words magnitude = rest >= 0x0f800000 ? rest | 0x7f800000 : Words(Floats(rest) * 0x1p112f);
  return Floats(magnitude | (half & 0x8000) << 16);
}

INLINE Shorts to_fp16(Floats x) {
  const Words bits = Words(x) & 0x7fffffff;
  Words half = (bits - (112 << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  half = Floats(bits) < 0x1p-14f ? Words(Floats(bits) + 0.5f) - 0x3f000000 : half;
  half = Floats(bits) >= 65520.f ? Words{} + 0x7c00 : half;
  return narrow((x == x ? half : Words{} + 0x7e00) | (Words(x) >> 16 & 0x8000));
}

#if defined(__AVX512BF16__)
constexpr bool kHasPairDot = true;
// Each lane of `total` gains the dot product of a lane of `pairs` with `pair`, all in bf16.
INLINE Floats pair_dot(Floats total, Words pairs, Word pair) {
  return _mm512_dpbf16_ps(total, __m512bh(pairs), __m512bh(Words{} + pair));
}
#else
constexpr bool kHasPairDot = false;
INLINE Floats pair_dot(Floats, Words, Word) { __builtin_trap(); }
#endif

// The codes of ops/native.py. The low four bits are the size in bytes.
enum Dtype : Int {
  kBool = 0x01, kInt32 = 0x04, kInt64 = 0x08,
  kE4M3 = 0x11, kE5M2 = 0x21, kFp16 = 0x12, kBf16 = 0x22, kFp32 = 0x14,
};

// A tensor's address and type. Indices count elements. `data` is null for Python's None.
struct Tensor {
  char* data;
  Dtype dtype;

  explicit operator bool() const { return data; }
  Int item_size() const { return dtype & 15; }
  Tensor operator+(Int i) const { return {data + i * item_size(), dtype}; }
  float* floats() const { return reinterpret_cast<float*>(data); }

  // Integers.
  Int operator[](Int i) const {
    if (dtype == kInt64) return read<int64_t>(data + 8 * i);
    return dtype == kBool ? data[i] : read<int32_t>(data + 4 * i);
  }
  void set(Int i, Int value) const {
    if (dtype == kInt64) return write(data + 8 * i, value);
    dtype == kBool ? write(data + i, char(value)) : write(data + 4 * i, int32_t(value));
  }
  void fill(Int first, Int last, Int value) const {
    if (first >= last) return;
    if (dtype == kInt64) std::fill(int64s() + first, int64s() + last, value);
    if (dtype == kInt32) std::fill(int32s() + first, int32s() + last, value);
    if (dtype == kBool) std::fill(data + first, data + last, value);
  }
  int32_t* int32s() const { return reinterpret_cast<int32_t*>(data); }
  int64_t* int64s() const { return reinterpret_cast<int64_t*>(data); }

  // Floats: up to `count` of them from i on. The other lanes read as zero.
  INLINE Floats load(Int i, Int count = kLanes) const {
    const char* from = (*this + i).data;
    char part[sizeof(Floats)];
    if (__builtin_expect(count < kLanes, 0)) {
      std::memset(part, 0, sizeof part);
      from = static_cast<char*>(std::memcpy(part, from, count * item_size()));
    }
    if (dtype == kBf16) return Floats(widen(read<Shorts>(from)) << 16);
    if (dtype == kFp32) return read<Floats>(from);
    if (dtype == kFp16) return from_fp16(widen(read<Shorts>(from)));
    const Words bytes = widen_bytes(from);
    if (dtype == kE5M2) return from_fp16(bytes << 8);
    return from_fp16((bytes & 0x7f) << 7 | (bytes & 0x80) << 8) * 256.f;
  }
  // Not for fp8.
  INLINE void store(Int i, Floats x, Int count = kLanes) const {
    char part[sizeof(Floats)];
    char* to = count < kLanes ? part : (*this + i).data;
    dtype == kFp32 ? write(to, x) : write(to, dtype == kBf16 ? to_bf16(x) : to_fp16(x));
    if (count < kLanes) std::memcpy((*this + i).data, part, count * item_size());
  }
  float value(Int i) const { return dtype == kFp32 ? floats()[i] : load(i, 1)[0]; }
  void set_value(Int i, float x) const {
    dtype == kFp32 ? write(floats() + i, x) : store(i, splat(x), 1);
  }
};

// At least `size` vectors that belong to this thread and keep their content until it grows.
template <int kId>
Floats* scratch(Int size) {
  static thread_local std::vector<Floats> buffer;
  if (Int(buffer.size()) < size) buffer.resize(size);
  return buffer.data();
}

// The part of [0, size) that falls to the calling thread.
struct Share {
  Int first, last;
  explicit Share(Int size)
      : first(size * omp_get_thread_num() / omp_get_num_threads()),
        last(size * (omp_get_thread_num() + 1) / omp_get_num_threads()) {}
};
