// A batch of logits to sample from, and the verification of chains of drafts against it.
#pragma once

#include "gumbel.h"

inline float log_total(const Logits& row) { return row.top + std::log(float(row.mass())); }

struct Sampling {
  Rows logits;
  Int vocab_size;
  Tensor idx_mapping, temperature, seeds, positions;
  Int fp64;

  Int pick(const Logits& row, Int slot, Int position) const {
    if (slot < 0 || temperature.value(slot) == 0) return row.argmax();
    return Gumbel(seeds[slot], position, fp64).pick(row);
  }

  float log_uniform(Int slot, Int r) const { return std::log(uniform(seeds[slot], positions[r])); }
};

struct Chains {
  Sampling s;  // idx_mapping has a slot for each request
  Int num_reqs;
  Tensor drafts, cu_num_logits;
  Rows sampled;
  Tensor num_sampled;

  // Above temperature zero, `judge(slot, row, depth)` gives a row's draft or another token.
  template <class Judge>
  void verify(Judge judge) const {
    for_rows(num_reqs, [&](Int req) {
      const Int slot = s.idx_mapping[req], first = cu_num_logits[req];
      const Int last = cu_num_logits[req + 1] - 1;
      num_sampled.set(req, 0);
      for (Int r = first; r <= last; ++r) {
        const Int draft = r < last ? drafts[r + 1] : -1;
        const Int token = draft >= 0 && s.temperature.value(slot) != 0
                              ? judge(slot, r, r - first)
                              : s.pick(Logits(s.logits[r], s.vocab_size), slot, s.positions[r]);
        sampled[req].set(r - first, token);
        num_sampled.set(req, r - first + 1);
        if (token != draft) break;
      }
    });
  }
};
