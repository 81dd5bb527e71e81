// The chain that vLLM's DFlash2, LiLiCorr and DSpine drafters pick from a few candidates a depth.
#include "drafter.h"
#include "gumbel.h"

struct TopK {
  Rows logits;
  Int num_rows, vocab_size, k;
  Tensor values, tokens;  // dense, best first; ties go to the lower token
};

extern "C" void top_k(const TopK& a) {
  for_rows(a.num_rows, [&](Int r) {
    const Logits row(a.logits[r], a.vocab_size);
    const auto better = [&](Int x, Int y) { return row[x] != row[y] ? row[x] > row[y] : x < y; };
    std::vector<Int> best;
    float floor = -INFINITY;
    for (Int v = 0; v < row.num_vectors; ++v) {
      for (unsigned bits = at_least(row.vectors[v], floor); bits; bits &= bits - 1) {
        best.push_back(v * kLanes + __builtin_ctz(bits));  // padding loses every tie
      }
      if (Int(best.size()) < 2 * a.k) continue;
      std::nth_element(best.begin(), best.begin() + a.k - 1, best.end(), better);
      best.resize(a.k);
      floor = std::nextafter(row[best.back()], INFINITY);
    }
    std::sort(best.begin(), best.end(), better);
    for (Int i = 0; i < a.k; ++i) {
      a.values.set_value(r * a.k + i, row[best[i]]);
      a.tokens.set(r * a.k + i, best[i]);
    }
  });
}

// Tensors by request and depth are dense.
struct Walk {
  Grid grid;
  Tensor edges;  // [request, depth, the candidate before, candidate]
  Tensor candidates, positions, idx_mapping, temperature, seeds;
  Tensor drafts, scores;  // `scores` gets the rows of `edges` that were picked from
  Int num_steps, top_k, samples, fp64;
};

extern "C" void walk(const Walk& a) {
  for (Int r = 0; r < a.grid.x; ++r) {
    const Int slot = a.idx_mapping[r * a.num_steps];
    if (slot < 0) continue;
    const float temperature = a.samples ? a.temperature.value(slot) : 0;
    for (Int depth = 0, picked = 0; depth < a.num_steps; ++depth) {
      const Int row = r * a.num_steps + depth;
      const Tensor edges = a.edges + (row * a.top_k + picked) * a.top_k;
      const Tensor tokens = a.candidates + row * a.top_k;
      const Int position = a.positions[row] - 1 + kDraftPositions;
      const Gumbel noise(draft_seed(a.seeds[slot], depth), position, a.fp64);
      double best = -INFINITY;
      picked = 0;
      for (Int i = 0; i < a.top_k; ++i) {
        const float edge = edges.value(i);
        const double score = temperature ? noise.score(edge / temperature, tokens[i]) : edge;
        if (score > best) best = score, picked = i;
      }
      copy_floats(a.scores + row * a.top_k, edges, a.top_k);
      a.drafts.set(row, tokens[picked]);
    }
  }
}

// The verifier reads whole rows of logits, which are -inf but for the latest candidates.
struct Publish {
  Grid grid;
  DraftLogits logits;
  Tensor published, candidates, scores, idx_mapping;
  Int num_steps, top_k;
};

extern "C" void publish(const Publish& a) {
  for (Int row = 0; row < a.grid.x; ++row) {
    const Int plane = a.logits.plane_of(a.idx_mapping[row]), depth = row % a.num_steps;
    if (plane < 0) continue;
    const Tensor logits = a.logits.values[plane][depth];
    const Tensor published = a.published + (plane * a.num_steps + depth) * a.top_k;
    for (Int i = 0; i < a.top_k; ++i) logits.set_value(published[i], -INFINITY);
    for (Int i = 0; i < a.top_k; ++i) {
      published.set(i, a.candidates[row * a.top_k + i]);
      logits.set_value(published[i], a.scores.value(row * a.top_k + i));
    }
  }
}
