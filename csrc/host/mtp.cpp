// The inputs of vLLM's MTP drafter that has a module for each depth.
//
// Every pass has all of the step's rows. Later modules saw drafts that have since been rejected, so
// a step first replays some rows of the step before.
#include "drafter.h"

struct Replay {
  Tensor idx_mapping, query_start_loc, num_rejected, num_saved;
  Int num_steps;

  struct Request {
    Int slot, first, num_kept, num_replayed;
    Int first_saved;  // saved rows are aligned to the end of a window of num_steps - 1
  };

  Request operator[](Int r) const {
    const Int slot = idx_mapping[r], first = query_start_loc[r];
    const Int replayed = std::min(std::max<Int>(num_rejected[r] - 1, 0), num_saved[slot]);
    const Int kept = query_start_loc[r + 1] - first - num_rejected[r];
    return {slot, first, kept, replayed, num_steps - 1 - replayed};
  }
};

struct PrepareTokens {
  Grid grid;
  Replay replay;
  Tensor last_rows, input_ids, positions, seq_lens;
  Rows prompt_ahead;  // while in a prompt, its tokens take the drafts' place; else -1
  Tensor target_ids, target_positions, target_seq_lens;
  Rows saved_ids, next_prefill_tokens;
  Tensor last_sampled, num_sampled;
  Int max_num_reqs;
};

extern "C" void prepare_tokens(const PrepareTokens& a) {
  const Int num_reqs = a.grid.x;
  for (Int r = 0; r < num_reqs; ++r) {
    const auto [slot, first, kept, replayed, first_saved] = a.replay[r];
    const bool in_prompt = a.num_sampled[r] <= 0;
    const Int to = first + replayed, last = to + kept - 1;
    for (Int i = 1; i < kept; ++i) a.input_ids.set(to + i - 1, a.target_ids[first + i]);
    a.input_ids.set(last, (in_prompt ? a.next_prefill_tokens[0] : a.last_sampled)[slot]);
    for (Int i = 0; i < kept; ++i) a.positions.set(to + i, a.target_positions[first + i]);
    for (Int i = 0; i < replayed; ++i) {
      a.input_ids.set(first + i, a.saved_ids[slot][first_saved + i]);
      a.positions.set(first + i, a.target_positions[first] - replayed + i);
    }
    for (Int depth = 1; depth < a.replay.num_steps; ++depth) {
      a.prompt_ahead[r].set(depth - 1, in_prompt ? a.next_prefill_tokens[depth][slot] : -1);
    }
    a.last_rows.set(r, last);
    a.seq_lens.set(r, a.target_seq_lens[r] - replayed);
  }
  const Tensor starts = a.replay.query_start_loc;
  starts.fill(num_reqs, a.max_num_reqs + 1, starts[num_reqs]);
  a.seq_lens.fill(num_reqs, a.max_num_reqs, 0);
  a.last_rows.fill(num_reqs, a.max_num_reqs, 0);
}

// The rows of a step, and each request's last ones. Embeddings are for multimodal models.
struct States {
  Rows hidden, embeds;
  Planes saved_hidden, saved_embeds;
  Int size, has_embeds;
};

struct PrepareStates {
  Grid grid;
  Replay replay;
  States states;
  Rows target_hidden;
};

extern "C" void prepare_states(const PrepareStates& a) {
  const States& s = a.states;
  for (Int r = 0; r < a.grid.x; ++r) {
    const auto [slot, first, kept, replayed, first_saved] = a.replay[r];
    for (Int row = first; row < first + kept; ++row) {
      copy_floats(s.hidden[row + replayed], a.target_hidden[row], s.size);
    }
    for (Int i = 0; i < replayed; ++i) {
      const Int row = first + i, saved = first_saved + i;
      copy_floats(s.hidden[row], s.saved_hidden[slot][saved], s.size);
      if (s.has_embeds) copy_floats(s.embeds[row], s.saved_embeds[slot][saved], s.size);
    }
  }
}

struct PadSlots {
  Grid grid;
  Rows slots;
  Tensor query_start_loc, last_rows;
  Int pad;
};

extern "C" void pad_slots(const PadSlots& a) {
  for (Int group = 0; group < a.grid.x; ++group) {
    for (Int r = 0; r < a.grid.y; ++r) {
      a.slots[group].fill(a.last_rows[r] + 1, a.query_start_loc[r + 1], a.pad);
    }
  }
}

// A request's rows end before its rejected ones. One that pads the batch has a negative slot.
struct Spans {
  Tensor idx_mapping, query_start_loc, last_rows;

  template <class Body>
  void each(Int num_reqs, Body body) const {
    for (Int r = 0; r < num_reqs; ++r) {
      if (idx_mapping[r] >= 0) body(r, query_start_loc[r], last_rows[r]);
    }
  }
};

struct SaveRows {
  Grid grid;
  Spans spans;
  States states;
  Tensor input_ids;
  Rows saved_ids;
  Tensor num_saved;
  Int num_steps;
};

extern "C" void save_rows(const SaveRows& a) {
  const States& s = a.states;
  const Int window = a.num_steps - 1;
  a.spans.each(a.grid.x, [&](Int r, Int first, Int last) {
    const Int slot = a.spans.idx_mapping[r], count = std::clamp<Int>(last + 1 - first, 0, window);
    a.num_saved.set(slot, count);
    for (Int back = 0; back < count; ++back) {
      const Int row = last - back, saved = window - 1 - back;
      a.saved_ids[slot].set(saved, a.input_ids[row]);
      copy_floats(s.saved_hidden[slot][saved], s.hidden[row], s.size);
      if (s.has_embeds) copy_floats(s.saved_embeds[slot][saved], s.embeds[row], s.size);
    }
  });
}

struct ShiftIds {
  Grid grid;
  Spans spans;
  Tensor input_ids, drafts;
};

extern "C" void shift_ids(const ShiftIds& a) {
  a.spans.each(a.grid.x, [&](Int r, Int first, Int last) {
    for (Int row = first; row < last; ++row) a.input_ids.set(row, a.input_ids[row + 1]);
    a.input_ids.set(last, a.drafts[r]);
  });
}

struct ShiftEmbeds {
  Grid grid;
  Spans spans;
  Rows embeds, drafts;
  Int size;
};

extern "C" void shift_embeds(const ShiftEmbeds& a) {
  a.spans.each(a.grid.x, [&](Int r, Int first, Int last) {
    for (Int row = first; row < last; ++row) copy_floats(a.embeds[row], a.embeds[row + 1], a.size);
    copy_floats(a.embeds[last], a.drafts[r], a.size);
  });
}
