// Stands in for csrc/cuda/ptx.cuh. Memory is read here, where the sanitizers see it.
#pragma once

#include <cuda_runtime.h>

#include <cmath>

#include "params.h"

namespace ddtree::ptx {

inline char* shared_memory() { return simt::shared_memory; }
inline void sync_block() { simt::barrier(0, 0); }

template <int kThreads>
void sync_group(int id) {
  simt::barrier(id, kThreads);
}

template <class T>
T shuffle(T value, int source_lane) {
  simt::Lane& lane = simt::own_lane();
  lane.a[0] = std::bit_cast<uint32_t>(value), lane.b[0] = source_lane;
  simt::execute(simt_shuffle);
  return std::bit_cast<T>(lane.result[0]);
}

template <class T>
T shuffle_xor(T value, int lane_mask) {
  return shuffle(value, threadIdx.x % 32 ^ lane_mask);
}

inline bool any_lane(bool vote) {
  simt::Lane& lane = simt::own_lane();
  lane.a[0] = vote;
  simt::execute(simt_any);
  return lane.result[0];
}

inline void copy_async(char* shared, const char* global, bool valid) {
  const uint4 chunk = valid ? *reinterpret_cast<const uint4*>(global) : uint4{};
  simt::copy_async(shared, reinterpret_cast<const char(&)[16]>(chunk), valid);
}

inline void commit_copies() { simt::commit_copies(); }

template <int kPending>
void wait_copies() {
  simt::wait_copies(kPending);
}

inline simt::Lane& load_in_warp(const char* shared, simt::Instruction instruction) {
  simt::Lane& lane = simt::own_lane();
  const uint4& row = *reinterpret_cast<const uint4*>(shared);
  lane.address = shared;
  lane.a[0] = row.x, lane.a[1] = row.y, lane.a[2] = row.z, lane.a[3] = row.w;
  simt::execute(instruction);
  return lane;
}

inline uint4 load_fragment(const char* shared) {
  const uint32_t* r = load_in_warp(shared, simt_load_fragment).a;
  return {r[0], r[1], r[2], r[3]};
}

inline uint4 load_matrices_transposed(const char* shared) {
  const uint32_t* r = load_in_warp(shared, simt_ldmatrix_x4_trans).result;
  return {r[0], r[1], r[2], r[3]};
}

template <Dtype T>
[[gnu::noinline]] void mma(float (&c)[4], const uint4& a, uint32_t b0, uint32_t b1) {
  simt::Lane& lane = simt::own_lane();
  lane.a[0] = a.x, lane.a[1] = a.y, lane.a[2] = a.z, lane.a[3] = a.w;
  lane.b[0] = b0, lane.b[1] = b1;
  lane.c[0] = c[0], lane.c[1] = c[1], lane.c[2] = c[2], lane.c[3] = c[3];
  simt::execute(T == Dtype::kFloat16 ? simt_mma_f16 : simt_mma_bf16);
  c[0] = lane.c[0], c[1] = lane.c[1], c[2] = lane.c[2], c[3] = lane.c[3];
}

template <Dtype T>
uint32_t pack(float low, float high) {
  constexpr bool kBf16 = T == Dtype::kBFloat16;
  return simt_round(low, kBf16) | uint32_t{simt_round(high, kBf16)} << 16;
}

template <Dtype T>
float to_float(uint16_t bits) {
  return simt_to_float(bits, T == Dtype::kBFloat16);
}

template <Dtype T>
uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  return pack<T>(to_float<T>(a) * to_float<T>(b), to_float<T>(a >> 16) * to_float<T>(b >> 16));
}

inline float flush(float x) { return std::fpclassify(x) == FP_SUBNORMAL ? 0.0f : x; }
inline float exp2(float x) { return flush(exp2f(x)); }
inline float log2(float x) { return log2f(flush(x)); }
inline float reciprocal(float x) { return flush(1.0f / flush(x)); }

}  // namespace ddtree::ptx
