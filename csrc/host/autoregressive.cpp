// The inputs of vLLM's drafters that take a forward pass for each token: EAGLE, MTP and a draft
// model. The first pass reads the target's step, and each later one has a row for each request.
#include "drafter.h"

// EAGLE and MTP pair the target's state at a position with the token that follows it.
struct ShiftTokens {
  Grid grid;
  Tensor last_rows, depth, input_ids, positions, query_start_loc, seq_lens;
  Tensor target_ids, target_positions, target_start_loc, target_seq_lens;
  Tensor idx_mapping, last_sampled, next_prefill_tokens, num_sampled, num_rejected;
  Int max_num_reqs;
};

extern "C" void shift_tokens(const ShiftTokens& a) {
  const Int num_reqs = a.grid.x;
  for (Int r = 0; r < num_reqs; ++r) {
    const Int first = a.target_start_loc[r];
    const Int last = a.target_start_loc[r + 1] - a.num_rejected[r] - 1;
    const Tensor newest = a.num_sampled[r] > 0 ? a.last_sampled : a.next_prefill_tokens;
    for (Int row = first; row < last; ++row) a.input_ids.set(row, a.target_ids[row + 1]);
    a.input_ids.set(last, newest[a.idx_mapping[r]]);
    for (Int row = first; row <= last; ++row) a.positions.set(row, a.target_positions[row]);
    a.last_rows.set(r, last);
    a.query_start_loc.set(r, first);
    a.seq_lens.set(r, a.target_seq_lens[r]);
  }
  a.depth.set(0, 0);
  a.query_start_loc.fill(num_reqs, a.max_num_reqs + 1, a.target_start_loc[num_reqs]);
  a.seq_lens.fill(num_reqs, a.max_num_reqs, 0);
  a.last_rows.fill(num_reqs, a.max_num_reqs, 0);
}

// A draft model reads the accepted tokens and then the sampled one, so a request gains a row.
struct AppendToken {
  Grid grid;
  Tensor last_rows, input_ids, positions, query_start_loc, seq_lens;
  Tensor target_ids, target_positions, target_start_loc, target_seq_lens;
  Tensor idx_mapping, last_sampled, num_rejected;
  Int max_num_reqs, max_model_len;
};

extern "C" void append_token(const AppendToken& a) {
  const Int num_reqs = a.grid.x;
  for (Int r = 0; r < num_reqs; ++r) {
    const Int from = a.target_start_loc[r], to = from + r;
    const Int num_rows = a.target_start_loc[r + 1] - from, kept = num_rows - a.num_rejected[r];
    for (Int i = 0; i <= num_rows; ++i) {
      a.input_ids.set(to + i, i < kept ? a.target_ids[from + i] : 0);
      a.positions.set(to + i, std::min(a.target_positions[from] + i, a.max_model_len - 1));
    }
    a.input_ids.set(to + kept, a.last_sampled[a.idx_mapping[r]]);
    a.last_rows.set(r, to + kept);
    a.query_start_loc.set(r, to);
    a.seq_lens.set(r, std::min(a.target_seq_lens[r] + 1, a.max_model_len));
  }
  a.query_start_loc.fill(num_reqs, a.max_num_reqs + 1, a.target_start_loc[num_reqs] + num_reqs);
  a.seq_lens.fill(num_reqs, a.max_num_reqs, 0);
  a.last_rows.fill(num_reqs, a.max_num_reqs, 0);
}

// The inputs of a later pass.
struct DecodeInputs {
  Tensor input_ids, positions, sample_positions, seq_lens;
  Int advances;  // false for a drafter that only reads the target's KV cache

  void feed(Int r, Int token, Int seq_len, Int max_model_len) const {
    input_ids.set(r, token);
    sample_positions.set(r, sample_positions[r] + 1);
    seq_lens.set(r, advances ? std::min(seq_len + 1, max_model_len) : seq_len);
    if (advances) positions.set(r, std::min(positions[r] + 1, max_model_len - 1));
  }
};

struct BeginDecode {
  Grid grid;
  DecodeInputs inputs;
  Tensor query_start_loc;
  Rows drafts;
  Tensor target_seq_lens, num_rejected;
  Int max_num_reqs, max_model_len;
};

extern "C" void begin_decode(const BeginDecode& a) {
  const Int num_reqs = a.grid.x - 1;
  for (Int r = 0; r < num_reqs; ++r) {
    a.inputs.feed(r, a.drafts[r][0], a.target_seq_lens[r] - a.num_rejected[r], a.max_model_len);
    a.query_start_loc.set(r, r);
  }
  a.query_start_loc.fill(num_reqs, a.max_num_reqs + 1, num_reqs);
  a.inputs.seq_lens.fill(num_reqs, a.max_num_reqs, 0);
}

struct FeedBack {
  Grid grid;
  DecodeInputs inputs;
  Rows input_states, drafts, states;
  Tensor tokens, depth, max_model_len;
  Int hidden_size, num_steps;
};

extern "C" void feed_back(const FeedBack& a) {
  for (Int r = 0; r < a.grid.x; ++r) {
    a.drafts[r].set(a.depth[0], a.tokens[r]);
    if (a.depth[0] + 1 >= a.num_steps) continue;
    a.inputs.feed(r, a.tokens[r], a.inputs.seq_lens[r], a.max_model_len[0]);
    copy_floats(a.input_states[r], a.states[r], a.hidden_size);
  }
}
