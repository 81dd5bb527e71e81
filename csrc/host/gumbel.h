// vLLM's random numbers, which are functions of a request's seed, a position and a token.
#pragma once

#include "logits.h"

// A drafter's noise is keyed on far-off positions, and its seed on the draft's depth.
constexpr Int kDraftPositions = 1 << 30;
constexpr Int draft_seed(Int seed, Int depth) { return seed ^ depth << 32; }

// MurmurHash3 of (seed, position, token), for one token or a vector of them.
class Hash {
 public:
  Hash(Int seed, Int position, Word domain)
      : prefix(mix(mix(mix(domain, Word(seed)), Word(seed >> 32)), Word(position))) {}

  template <class T>
  INLINE T operator()(T token) const {
    T h = mix(T{} + prefix, token) ^ 16;
    h = (h ^ h >> 16) * 0x85ebca6b;
    h = (h ^ h >> 13) * 0xc2b2ae35;
    return h ^ h >> 16;
  }

 private:
  template <class T>
  static INLINE T mix(T h, T key) {
    key *= 0xcc9e2d51;
    h ^= (key << 15 | key >> 17) * 0x1b873593;
    return (h << 13 | h >> 19) * 5 + 0xe6546b64;
  }
  Word prefix;
};

class Gumbel {
 public:
  Gumbel(Int seed, Int position, bool fp64)
      : low(seed, position, 0), high(seed, position, 0x9e3779b9), fp64(fp64) {}

  Int pick(const Logits& logits) const {
    return pick(logits, [&](Int token) { return logits[token]; });
  }

  // `lowered` gives a token's true logit, which is at most the one in `logits`. Logarithms are
  // slow, so only a token whose bound reaches the best score gets its own.
  template <class Lowered>
  Int pick(const Logits& logits, Lowered lowered) const {
    Int best = logits.argmax();
    if (logits.top == -INFINITY) return best;
    double best_score = score(lowered(best), best);
    for (Int v = 0; v < logits.num_vectors; ++v) {
      if (!at_least(logits.vectors[v] + kMaxNoise, best_score)) continue;
      const Words tokens = Words(lane_ids() + int32_t(v * kLanes));
      unsigned bits = at_least(logits.vectors[v] + bound(tokens), best_score);
      for (; bits; bits &= bits - 1) {
        const Int token = v * kLanes + __builtin_ctz(bits);
        const double value = score(lowered(token), token);
        if (value > best_score || (value == best_score && token < best)) {
          best = token, best_score = value;
        }
      }
    }
    return best;
  }

  double score(float logit, Word token) const {
    const Word random = low(token);
    if (fp64) {
      const double u = (((uint64_t(high(token)) << 32 | random) >> 11) + 0.5) * 0x1p-53;
      return logit - std::log(-std::log(u == 1 ? u - 0x1p-53 : u));
    }
    const float u = (random >> 16) * 0x1p-16f + ((random & 0xffff) + 0.5f) * 0x1p-32f;
    if (u >= 0.25f) return logit - std::log(-std::log(std::max(1 - u, 0x1p-24f)));
    float series = 1.f / 8;
    for (int n = 7; n > 0; --n) series = 1.f / n + u * series;
    return logit - std::log(u * series);
  }

 private:
  static constexpr float kMaxNoise = 38;

  // The noise is -log(-log(1 - u)), which is below -log(u); a float's bits bound its logarithm.
  INLINE Floats bound(Words tokens) const {
    const Words random = fp64 ? ~high(tokens) : low(tokens);
    const Ints bits = Ints(__builtin_convertvector(Ints(random >> 1), Floats));
    return (158.01f - __builtin_convertvector(bits, Floats) * 0x1p-23f) * kLn2;
  }

  Hash low, high;
  bool fp64;
};

// Triton's `tl.rand` (Philox 4x32, 10 rounds), kept above zero.
inline float uniform(Int seed, Int offset) {
  Word c[4] = {Word(offset), Word(offset >> 32), 0, 0}, k0 = seed, k1 = seed >> 32;
  for (int round = 0; round < 10; ++round, k0 += 0x9e3779b9, k1 += 0xbb67ae85) {
    const uint64_t a = uint64_t(0xd2511f53) * c[0], b = uint64_t(0xcd9e8d57) * c[2];
    c[0] = b >> 32 ^ c[1] ^ k0, c[1] = b;
    c[2] = a >> 32 ^ c[3] ^ k1, c[3] = a;
  }
  const int32_t bits = c[0];
  return std::max(bits < 0 ? ~bits : bits, 1) * 4.6566127342e-10f;
}
