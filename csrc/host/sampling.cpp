// Picks tokens as vLLM's samplers do, with the same random numbers.
#include "logits.h"

namespace {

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

  // Logarithms are slow, so only a token whose bound reaches the best score gets its own.
  Int pick(const Logits& logits) const {
    Int best = logits.argmax();
    if (logits.top == -INFINITY) return best;
    double best_score = score(logits[best], best);
    for (Int v = 0; v < logits.num_vectors; ++v) {
      if (!at_least(logits.vectors[v] + kMaxNoise, best_score)) continue;
      const Words tokens = Words(lane_ids() + int32_t(v * kLanes));
      unsigned bits = at_least(logits.vectors[v] + bound(tokens), best_score);
      for (; bits; bits &= bits - 1) {
        const Int token = v * kLanes + __builtin_ctz(bits);
        const double value = score(logits[token], token);
        if (value > best_score || (value == best_score && token < best)) {
          best = token, best_score = value;
        }
      }
    }
    return best;
  }

 private:
  static constexpr float kMaxNoise = 38;

  // The noise is -log(-log(1 - u)), which is below -log(u); a float's bits bound its logarithm.
  INLINE Floats bound(Words tokens) const {
    const Words random = fp64 ? ~high(tokens) : low(tokens);
    const Ints bits = Ints(__builtin_convertvector(Ints(random >> 1), Floats));
    return (158.01f - __builtin_convertvector(bits, Floats) * 0x1p-23f) * kLn2;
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

  Hash low, high;
  bool fp64;
};

// Triton's `tl.rand` (Philox 4x32, 10 rounds), kept above zero.
float uniform(Int seed, Int offset) {
  Word c[4] = {Word(offset), Word(offset >> 32), 0, 0}, k0 = seed, k1 = seed >> 32;
  for (int round = 0; round < 10; ++round, k0 += 0x9e3779b9, k1 += 0xbb67ae85) {
    const uint64_t a = uint64_t(0xd2511f53) * c[0], b = uint64_t(0xcd9e8d57) * c[2];
    c[0] = b >> 32 ^ c[1] ^ k0, c[1] = b;
    c[2] = a >> 32 ^ c[3] ^ k1, c[3] = a;
  }
  const int32_t bits = c[0];
  return std::max(bits < 0 ? ~bits : bits, 1) * 4.6566127342e-10f;
}

struct Sampling {
  Rows logits;
  Int vocab_size;
  Tensor idx_mapping, temperature, seeds, positions;
  Int fp64;

  Int pick(const Logits& row, Int slot, Int position) const {
    if (slot < 0 || temperature.value(slot) == 0) return row.argmax();
    return Gumbel(seeds[slot], position, fp64).pick(row);
  }
};

struct Candidate {
  float logit, weight;
  int32_t token;
  bool operator<(const Candidate& other) const {
    return logit != other.logit ? logit > other.logit : token < other.token;
  }
};

// How many of the best candidates it takes to reach `mass`. They are moved to the front.
Int nucleus(std::vector<Candidate>& candidates, double mass) {
  auto first = candidates.begin(), last = candidates.end();
  while (last - first > 1) {
    const auto middle = first + (last - first) / 2;
    std::nth_element(first, middle, last);
    double better = 0;
    for (auto c = first; c < middle; ++c) better += c->weight;
    if (better >= mass) {
      last = middle;
    } else {
      first = middle, mass -= better;
    }
  }
  return last - candidates.begin();
}

// Keeps the k best tokens, then the fewest of those that hold p of their mass. Ties go to the
// lower token.
void keep_top(Tensor out, Int size, Int k, float p) {
  const Logits row(out, size);
  if (!std::isfinite(row.top)) return;
  double mass = k < size ? 0 : p * row.mass();
  float floor = std::numeric_limits<float>::lowest();
  for (float gap : {3.f, 5.f, 7.f, 9.f, 11.f, 13.f, 16.f, 20.f, 28.f, 48.f, 96.f}) {
    if (k < size ? row.count(row.top - gap) >= k : row.mass(row.top - gap) >= mass) {
      floor = row.top - gap;
      break;
    }
  }
  static thread_local std::vector<Candidate> storage;
  std::vector<Candidate>& kept = storage;
  kept.clear();
  for (Int v = 0; v < row.num_vectors; ++v) {
    unsigned bits = at_least(row.vectors[v], floor);
    if (!bits) continue;
    for (const Floats weights = row.weights(v); bits; bits &= bits - 1) {
      const int lane = __builtin_ctz(bits);
      kept.push_back({row.vectors[v][lane], weights[lane], int32_t(v * kLanes + lane)});
    }
  }
  if (k < Int(kept.size())) {
    std::nth_element(kept.begin(), kept.begin() + k, kept.end());
    kept.resize(k);
  }
  if (k < size) {
    for (const Candidate& c : kept) mass += double(p) * c.weight;
  }
  if (p < 1) kept.resize(nucleus(kept, mass));
  for (Int i = 0; i < size; i += kLanes) out.store(i, splat(-INFINITY), size - i);
  for (const Candidate& c : kept) out.set_value(c.token, c.logit);
}

}  // namespace

struct Sample {
  Sampling s;  // idx_mapping has a slot for each row, or is null for the plain argmax
  Int num_rows, apply_temperature, position_offset;
  Tensor out;
};

extern "C" void sample(const Sample& a) {
  const Sampling& s = a.s;
  for_rows(a.num_rows, [&](Int r) {
    const Int slot = s.idx_mapping ? s.idx_mapping[r] : -1;
    const float temperature = slot >= 0 && a.apply_temperature ? s.temperature.value(slot) : 0;
    const Logits row(s.logits[r], s.vocab_size, temperature ? temperature : 1);
    a.out.set(r, s.pick(row, slot, slot < 0 ? 0 : s.positions[r] + a.position_offset));
  });
}

// Rejection sampling of chains that were drafted greedily.
struct Verify {
  Sampling s;  // idx_mapping has a slot for each request
  Int num_reqs;
  Tensor drafts, cu_num_logits;
  Rows sampled;
  Tensor num_sampled;
};

extern "C" void verify(const Verify& a) {
  const Sampling& s = a.s;
  for_rows(a.num_reqs, [&](Int req) {
    const Int slot = s.idx_mapping[req], first = a.cu_num_logits[req];
    const Int last = a.cu_num_logits[req + 1] - 1;
    a.num_sampled.set(req, 0);
    for (Int r = first; r <= last; ++r) {
      Logits row(s.logits[r], s.vocab_size);
      const Int draft = r < last ? a.drafts[r + 1] : -1;
      bool accepted = false;
      if (draft >= 0 && s.temperature.value(slot) != 0) {
        const float log_total = row.top + std::log(float(row.mass()));
        accepted = row[draft] - log_total > std::log(uniform(s.seeds[slot], s.positions[r]));
        if (!accepted) row.remove(draft);
      }
      const Int token = accepted ? draft : s.pick(row, slot, s.positions[r]);
      a.sampled[req].set(r - first, token);
      a.num_sampled.set(req, r - first + 1);
      if (token != draft) break;
    }
  });
}

struct TopKTopP {
  Rows logits;
  Int num_rows, vocab_size;
  Tensor k, p;
};

extern "C" void top_k_top_p(const TopKTopP& a) {
  for_rows(a.num_rows, [&](Int r) {
    const Int k = a.k ? a.k[r] : a.vocab_size;
    const float p = a.p ? a.p.value(r) : 1;
    if (k < a.vocab_size || p < 1) keep_top(a.logits[r], a.vocab_size, k, p);
  });
}

struct Logprobs {
  Grid grid;
  Tensor out;
  Rows logits, tokens;
  Int num_tokens, vocab_size;
};

extern "C" void logprobs(const Logprobs& a) {
  for_rows(a.grid.x, [&](Int r) {
    const Logits row(a.logits[r], a.vocab_size);
    const float log_mass = std::log(row.mass());
    for (Int i = 0; i < a.num_tokens; ++i) {
      a.out.set_value(r * a.num_tokens + i, a.logits[r].value(a.tokens[r][i]) - row.top - log_mass);
    }
  });
}

struct Ranks {
  Grid grid;
  Tensor out;
  Rows logits;
  Tensor tokens;
  Int vocab_size;
};

extern "C" void ranks(const Ranks& a) {
  for_rows(a.grid.x, [&](Int r) {
    const Logits row(a.logits[r], a.vocab_size);
    a.out.set(r, row.count(row[a.tokens[r]]));
  });
}
