// Picks tokens as vLLM's samplers do, with the same random numbers.
#include "sampling.h"

namespace {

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
extern "C" void verify(const Chains& a) {
  const Sampling& s = a.s;
  a.verify([&](Int slot, Int r, Int) {
    Logits row(s.logits[r], s.vocab_size);
    const Int draft = a.drafts[r + 1];
    if (row[draft] - log_total(row) > s.log_uniform(slot, r)) return draft;
    row.remove(draft);
    return s.pick(row, slot, s.positions[r]);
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
