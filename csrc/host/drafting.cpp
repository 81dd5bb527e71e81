// The bookkeeping kernels of vLLM's DFlash and n-gram drafters and of its verifier.
#include "launch.h"

struct GatherDrafts {
  Grid grid;
  Tensor drafts, draft_positions, input_ids, positions, logits_indices, idx_mapping;
  Tensor local_positions, prefill_lens;
  Int num_logits;
};

extern "C" void gather_drafts(const GatherDrafts& a) {
  for (Int i = 0; i < a.num_logits; ++i) {
    const Int row = a.logits_indices[i], local = a.local_positions[i];
    const bool fake = local > 0 && a.positions[row] - local < a.prefill_lens[a.idx_mapping[i]];
    a.drafts.set(i, fake ? -1 : a.input_ids[row]);
    a.draft_positions.set(i, a.positions[row]);
  }
}

struct FlattenSampled {
  Grid grid;
  Tensor flat;
  Rows sampled;
  Tensor num_sampled, cu_num_logits;
};

extern "C" void flatten_sampled(const FlattenSampled& a) {
  for (Int r = 0; r < a.grid.x; ++r) {
    for (Int i = 0; i < a.num_sampled[r]; ++i) a.flat.set(a.cu_num_logits[r] + i, a.sampled[r][i]);
  }
}

struct PrepareDflash {
  Grid grid;
  Tensor input_ids, positions, is_padding, query_start_loc, seq_lens, slots;
  Tensor context_positions, context_slots, sample_rows, sample_positions, sample_mapping;
  Tensor temperature_out, seeds_out;
  Tensor target_positions, target_start_loc, idx_mapping, last_sampled, next_prefill_tokens;
  Tensor num_sampled, num_rejected, temperature, seeds;
  Rows block_table;
  Int mask_token, block_size, block_stride, num_queries, num_steps;
  Int max_num_reqs, max_num_tokens, max_model_len, num_reqs, sample_from_anchor, pad;

  Int slot_of(Int r, Int position) const {
    const Int block = block_table[r][std::min(position / block_size, block_table.stride - 1)];
    return block ? block * block_stride + position % block_size : pad;
  }
};

extern "C" void prepare_dflash(const PrepareDflash& a) {
  for (Int r = 0; r < a.num_reqs; ++r) {
    const Int slot = a.idx_mapping[r], end = a.target_start_loc[r + 1];
    const Int kept = end - a.num_rejected[r], first = a.target_positions[kept - 1] + 1;
    for (Int row = a.target_start_loc[r]; row < end; ++row) {
      a.context_positions.set(row, row < kept ? a.target_positions[row] : 0);
      a.context_slots.set(row, row < kept ? a.slot_of(r, a.target_positions[row]) : a.pad);
    }
    const Int root = (a.num_sampled[r] > 0 ? a.last_sampled : a.next_prefill_tokens)[slot];
    for (Int i = 0; i < a.num_queries; ++i) {
      const Int row = r * a.num_queries + i, step = i - !a.sample_from_anchor;
      a.input_ids.set(row, i ? a.mask_token : root);
      a.is_padding.set(row, false);
      a.positions.set(row, std::min(first + i, a.max_model_len - 1));
      a.slots.set(row, a.slot_of(r, first + i));
      if (step < 0) continue;
      a.sample_rows.set(r * a.num_steps + step, row);
      a.sample_positions.set(r * a.num_steps + step, first + step + 1);
      a.sample_mapping.set(r * a.num_steps + step, slot);
    }
    a.query_start_loc.set(r, r * a.num_queries);
    a.seq_lens.set(r, std::min(first + a.num_queries, a.max_model_len));
    a.temperature_out.set_value(slot, a.temperature.value(slot));
    a.seeds_out.set(slot, a.seeds[slot]);
  }
  const Int num_rows = a.num_reqs * a.num_queries;
  const Int num_samples = a.num_reqs * a.num_steps, max_samples = a.max_num_reqs * a.num_steps;
  a.query_start_loc.fill(a.num_reqs, a.max_num_reqs + 1, num_rows);
  a.seq_lens.fill(a.num_reqs, a.max_num_reqs, 0);
  a.sample_rows.fill(num_samples, max_samples, 0);
  a.sample_positions.fill(num_samples, max_samples, 0);
  a.sample_mapping.fill(num_samples, max_samples, -1);
  a.input_ids.fill(num_rows, a.max_num_tokens, 0);
  a.positions.fill(num_rows, a.max_num_tokens, 0);
  a.is_padding.fill(num_rows, a.max_num_tokens, true);
  a.slots.fill(num_rows, a.max_num_tokens, a.pad);
}

// vLLM's n-gram drafter: each block of a row reports the longest, then latest, repeat of the
// row's end as n * (max_len + 1) + start + 1, or 0. Here block 0 reports for the whole row.
struct NgramScan {
  Grid grid;
  Rows tokens;
  Tensor idx_mapping, total_lens, num_sampled;
  Rows scores;
  Int max_len, min_n, max_n;
};

extern "C" void ngram_scan(const NgramScan& a) {
  for (Int r = 0; r < a.grid.x; ++r) {
    const Int slot = a.idx_mapping[r], length = a.num_sampled[r] > 0 ? a.total_lens[slot] : 0;
    const Tensor tokens = a.tokens[slot];
    Int best = 0;
    for (Int end = 1; end < length; ++end) {
      Int n = 0;
      while (n < std::min(a.max_n, end) && tokens[end - 1 - n] == tokens[length - 1 - n]) ++n;
      if (n >= a.min_n) best = std::max(best, n * (a.max_len + 1) + end - n + 1);
    }
    a.scores[r].fill(1, a.grid.y, 0);
    a.scores[r].set(0, best);
  }
}

struct NgramFinish {
  Grid grid;
  Rows tokens;
  Tensor idx_mapping, total_lens, last_sampled;
  Rows scores;
  Tensor drafts;
  Int max_len, num_drafts;
};

extern "C" void ngram_finish(const NgramFinish& a) {
  for (Int r = 0; r < a.grid.x; ++r) {
    const Int slot = a.idx_mapping[r], length = a.total_lens[slot], score = a.scores[r][0] - 1;
    const Int first = score < 0 ? length : score / (a.max_len + 1) + score % (a.max_len + 1);
    for (Int i = 0; i < a.num_drafts; ++i) {
      const Int token = first + i < length ? a.tokens[slot][first + i] : a.last_sampled[slot];
      a.drafts.set(r * a.num_drafts + i, token);
    }
  }
}
