// The best tokens of each row of logits, and the row's logsumexp, in two vectorised passes.
//
// The first pass scores the row and keeps the maxima of 2k or more interleaved groups. At least k
// scores reach the k-th largest maximum and few more do, so the second pass has little to sort.

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <vector>

#if defined(__AVX2__)
#include <immintrin.h>
#endif

namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
using Longs = int64_t __attribute__((vector_size(8 * kLanes)));

constexpr float kLn2 = 0.69314718056f;
constexpr uint32_t kHighWordSeed = 0x9E3779B9;  // of the 53-bit draw in vLLM's fp64 sampler

inline Floats splat(float value) { return Floats{} + value; }

// The second argument wins over a NaN.
inline Floats larger(Floats a, Floats b) { return a > b ? a : b; }

// Bit i says that lane i is at least `bound`.
inline uint32_t lanes_reaching(Floats values, float bound) {
#if defined(__AVX512F__)
  return _mm512_cmp_ps_mask(values, splat(bound), _CMP_GE_OQ);
#elif defined(__AVX2__)
  return _mm256_movemask_ps(Floats(values >= bound));
#else
  uint32_t mask = 0;
  for (int lane = 0; lane < kLanes; ++lane) mask |= uint32_t{values[lane] >= bound} << lane;
  return mask;
#endif
}

// Each `load` reads `count` elements and leaves the other lanes 0.
inline Floats load(const float* from, int count) {
  Floats values{};
  std::memcpy(&values, from, count * sizeof *from);
  return values;
}

inline Floats load(const uint16_t* from, int count) {  // bfloat16
  Halves values{};
  std::memcpy(&values, from, count * sizeof *from);
#if defined(__AVX512F__)
  return Floats(Words(_mm512_cvtepu16_epi32(__m256i(values))) << 16);
#elif defined(__AVX2__)
  return Floats(Words(_mm256_cvtepu16_epi32(__m128i(values))) << 16);
#else
  return Floats(__builtin_convertvector(values, Words) << 16);
#endif
}

inline Words load(const int64_t* from, int count) {
  Longs values{};
  std::memcpy(&values, from, count * sizeof *from);
  return __builtin_convertvector(values, Words);
}

// e^x for x <= 0. It stops at e^-80, which no sum that holds a 1 can tell from 0.
inline Floats exp_of(Floats x) {
  constexpr float kRounder = 3 << 22;  // adding it leaves the nearest integer in the low bits
  const Floats power = larger(x, splat(-80)) * (1 / kLn2);
  const Floats rounded = power + kRounder;
  const Floats r = (power - (rounded - kRounder)) * kLn2;
  Floats series = splat(1.f / 720);
  for (float term : {1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f}) series = series * r + term;
  return Floats(Words(series) + (Words(rounded) << 23));
}

// Splits a positive x into 2^exponent * (1 + fraction), with 1 + fraction in [sqrt 1/2, sqrt 2).
struct Split {
  Ints exponent;
  Floats fraction;

  explicit Split(Floats x)
      : exponent((Ints(x) - 0x3F3504F3) >> 23),
        fraction(Floats(Words(x) - (Words(exponent) << 23)) - 1) {}

  Floats log() const {  // log(1 + f) = 2 atanh(f / (2 + f))
    const Floats s = fraction / (fraction + 2), square = s * s;
    const Floats series = ((square * (2.f / 7) + 2.f / 5) * square + 2.f / 3) * square + 2;
    return __builtin_convertvector(exponent, Floats) * kLn2 + s * series;
  }
};

// One round of MurmurHash3_x86_32.
inline Words absorb(Words state, Words word) {
  word *= 0xCC9E2D51;
  state ^= (word << 15 | word >> 17) * 0x1B873593;
  return (state << 13 | state >> 19) * 5 + 0xE6546B64;
}

// The noise of vLLM's sampler, from the hash of (seed, position, token).
class Gumbel {
 public:
  Gumbel() = default;
  Gumbel(int64_t seed, int64_t position, bool use_fp64)
      : state_(Words{} + (use_fp64 ? kHighWordSeed : 0)), flip_(use_fp64 ? ~0u : 0) {
    for (int64_t word : {seed, seed >> 32, position}) {
      state_ = absorb(state_, Words{} + static_cast<uint32_t>(word));
    }
  }

  // Turns vectors of tokens into their draws. One loop would wait on its own long chain.
  void draw(Floats* values, int64_t count) const {
    for (int64_t i = 0; i < count; ++i) {
      Words bits = absorb(state_, Words(values[i])) ^ 16;
      bits = (bits ^ bits >> 16) * 0x85EBCA6B;
      bits = (bits ^ bits >> 13) * 0xC2B2AE35;
      values[i] = Floats(bits ^ bits >> 16 ^ flip_);
    }
    // A draw is -log(-log(1 - u)). The largest come from a tiny u, which 1 - u would round away.
    for (int64_t i = 0; i < count; ++i) {
      const Words bits = Words(values[i]);
      Split rest(uniform(~bits));
      rest.fraction = rest.exponent == 0 ? -uniform(bits) : rest.fraction;
      values[i] = -rest.log();
    }
    for (int64_t i = 0; i < count; ++i) values[i] = -Split(values[i]).log();
  }

 private:
  static Floats uniform(Words bits) {
    return __builtin_convertvector(bits, Floats) * 0x1p-32f + 0x1p-33f;
  }

  Words state_{};
  uint32_t flip_ = 0;  // the fp64 sampler draws -log(-log(u)); its high word is all a float shows
};

struct Row {
  int64_t size;
  int64_t token_offset;
  const int64_t* token_ids;  // may be null
  float logit_weight = 1;
  float noise_weight = 0;
  Gumbel gumbel{};
};

struct Candidate {
  float score;
  int32_t token;

  bool operator<(const Candidate& other) const {  // best first
    return score != other.score ? score > other.score : token < other.token;
  }
};

struct Scratch {
  std::vector<Floats> scores, maxima;
  std::vector<float> bounds;
  std::vector<Candidate> found;
};

inline Ints lane_numbers() {
  Ints lanes;
  for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
  return lanes;
}

// Calls `visit(column, count)` for each vector of a row. Only the last may be short.
template <typename Visit>
inline void for_each_vector(int64_t size, Visit visit) {
  int64_t column = 0;
  for (; column + kLanes <= size; column += kLanes) visit(column, kLanes);
  if (column < size) visit(column, size - column);
}

void draw_noise(const Row row, Floats* out) {
  Floats* next = out;
  for_each_vector(row.size, [&](int64_t column, int count) __attribute__((always_inline)) {
    const uint32_t first = row.token_offset + column;
    *next++ = Floats(row.token_ids ? load(row.token_ids + column, count)
                                   : Words(lane_numbers()) + first);
  });
  row.gumbel.draw(out, next - out);
}

template <typename Logit>
void score_row(const Logit* logits, const Row row, Scratch& scratch) {
  Floats* out = scratch.scores.data();
  Floats* const maxima = scratch.maxima.data();
  const size_t num_maxima = scratch.maxima.size();
  const bool is_noisy = row.noise_weight != 0;
  if (is_noisy) draw_noise(row, out);

  size_t group = 0;
  for_each_vector(row.size, [&](int64_t column, int count) __attribute__((always_inline)) {
    Floats scores = load(logits + column, count) * row.logit_weight;
    if (is_noisy) scores += *out * row.noise_weight;
    scores = larger(scores, splat(-INFINITY));
    scores = scores < FLT_MAX ? scores : splat(FLT_MAX);
    if (count < kLanes) scores = lane_numbers() < count ? scores : splat(-INFINITY);
    *out++ = scores;
    maxima[group] = larger(scores, maxima[group]);
    if (++group == num_maxima) group = 0;
  });
}

// Leaves the best k in `scratch.found`, and returns the logsumexp.
float select(const Row& row, int64_t k, Scratch& scratch) {
  auto& bounds = scratch.bounds;
  bounds.resize(scratch.maxima.size() * kLanes);
  std::memcpy(bounds.data(), scratch.maxima.data(), bounds.size() * sizeof(float));
  std::nth_element(bounds.begin(), bounds.begin() + k - 1, bounds.end(), std::greater<>());
  const float bound = std::max(bounds[k - 1], -FLT_MAX);
  const float top = *std::max_element(bounds.begin(), bounds.begin() + k);

  auto& found = scratch.found;
  found.clear();
  if (top == -INFINITY) return top;

  constexpr size_t kBlock = 64;  // a float sum this short keeps its precision
  const Floats* scores = scratch.scores.data();
  double total = 0;
  for (size_t first = 0; first < scratch.scores.size(); first += kBlock) {
    const size_t last = std::min(first + kBlock, scratch.scores.size());
    Floats sums{};
    uint64_t hits = 0;
    for (size_t i = first; i < last; ++i) {
      sums += exp_of(scores[i] - top);
      hits |= uint64_t{lanes_reaching(scores[i], bound) != 0} << (i - first);
    }
    for (int lane = 0; lane < kLanes; ++lane) total += sums[lane];
    for (; hits; hits &= hits - 1) {
      const size_t i = first + __builtin_ctzll(hits);
      for (uint32_t mask = lanes_reaching(scores[i], bound); mask; mask &= mask - 1) {
        const int lane = __builtin_ctz(mask);
        const int64_t column = i * kLanes + lane;
        const int64_t token = row.token_ids ? row.token_ids[column] : row.token_offset + column;
        found.push_back({scores[i][lane], static_cast<int32_t>(token)});
      }
    }
  }
  const size_t count = std::min<size_t>(k, found.size());
  std::nth_element(found.begin(), found.begin() + count, found.end());
  found.resize(count);
  std::sort(found.begin(), found.end());
  return top + std::log(total);
}

template <typename Logit>
float rank_row(const Logit* logits, const Row& row, int64_t k, Scratch& scratch) {
  scratch.scores.resize((row.size + kLanes - 1) / kLanes);
  scratch.maxima.assign(std::max<int64_t>(4, 2 * k / kLanes + 1), splat(-INFINITY));
  score_row(logits, row, scratch);
  return select(row, k, scratch);
}

}  // namespace

// `logits` holds float32 or bfloat16. `token_ids` may be null, and so may the four noise arrays.
extern "C" void top_candidates(const void* logits, int64_t is_bfloat16, int64_t row_stride,
                               int64_t num_rows, int64_t vocab_size, int64_t k,
                               int64_t token_offset, const int64_t* token_ids, int64_t ids_stride,
                               const int64_t* seeds, const int64_t* positions,
                               const float* logit_weights, const float* noise_weights,
                               int64_t use_fp64, float* scores, int64_t* tokens, float* log_total) {
#pragma omp parallel for schedule(dynamic) if (num_rows > 1 && num_rows * vocab_size > 32768)
  for (int64_t i = 0; i < num_rows; ++i) {
    thread_local Scratch scratch;
    Row row{vocab_size, token_offset, token_ids + i * ids_stride};
    if (seeds) {
      row.logit_weight = logit_weights[i];
      row.noise_weight = noise_weights[i];
      row.gumbel = Gumbel(seeds[i], positions[i], use_fp64);
    }
    log_total[i] =
        is_bfloat16
            ? rank_row(static_cast<const uint16_t*>(logits) + i * row_stride, row, k, scratch)
            : rank_row(static_cast<const float*>(logits) + i * row_stride, row, k, scratch);
    scratch.found.resize(k, {-INFINITY, -1});
    for (int64_t j = 0; j < k; ++j) {
      scores[i * k + j] = scratch.found[j].score;
      tokens[i * k + j] = scratch.found[j].token;
    }
  }
}
