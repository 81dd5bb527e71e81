// Drafts that are sampled from the drafter's distribution, and verified against it.
#include "drafter.h"
#include "sampling.h"

struct Draft {
  Sampling s;  // idx_mapping has a slot for each row, negative for padding
  DraftLogits kept;
  Rows depths;  // the stride is 0 if the rows share one
  Int num_rows;
  Tensor out;
};

extern "C" void draft(const Draft& a) {
  const Sampling& s = a.s;
  for_rows(a.num_rows, [&](Int r) {
    const Int slot = s.idx_mapping[r], plane = a.kept.plane_of(slot), depth = a.depths[r][0];
    if (plane >= 0) copy_floats(a.kept.values[plane][depth], s.logits[r], s.vocab_size);
    const float temperature = slot < 0 ? 0 : s.temperature.value(slot);
    const Logits row(s.logits[r], s.vocab_size, temperature ? temperature : 1);
    if (!temperature) return a.out.set(r, row.argmax());
    const Gumbel noise(draft_seed(s.seeds[slot], depth), s.positions[r] + kDraftPositions, s.fp64);
    a.out.set(r, noise.pick(row));
  });
}

struct Verify {
  Chains chains;
  DraftLogits kept;
};

// A draft is accepted with probability p / q. Otherwise the token is drawn from max(p - q, 0).
extern "C" void verify(const Verify& a) {
  const Sampling& s = a.chains.s;
  a.chains.verify([&](Int slot, Int r, Int depth) {
    const float temperature = s.temperature.value(slot);
    const Tensor guess = a.kept.values[std::max<Int>(a.kept.plane_of(slot), 0)][depth];
    const float guess_total = log_total(Logits(guess, s.vocab_size, temperature));
    const auto log_q = [&](Int token) { return guess.value(token) / temperature - guess_total; };
    const Logits row(s.logits[r], s.vocab_size);
    const float total = log_total(row);
    const Int draft = a.chains.drafts[r + 1];
    if (row[draft] - total > s.log_uniform(slot, r) + log_q(draft)) return draft;
    return Gumbel(s.seeds[slot], s.positions[r], s.fp64).pick(row, [&](Int token) {
      const float ratio = row[token] == -INFINITY ? 1 : std::exp(log_q(token) - row[token] + total);
      return ratio < 1 ? row[token] + std::log1p(-ratio) : -INFINITY;
    });
  });
}
