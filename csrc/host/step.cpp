// The bookkeeping kernels of vLLM's model runner.
#include "launch.h"

// Row `row` of the int32 table whose address is entry `group` of `addresses`.
static Tensor table_row(Tensor addresses, Tensor strides, Int group, Int row) {
  return Tensor{reinterpret_cast<char*>(addresses[group]), kInt32} + row * strides[group];
}

struct Writes {
  Tensor indices, starts, contents, cu_lens;

  void apply(Int i, Tensor row) const {
    const Int first = i ? cu_lens[i - 1] : 0;
    std::memcpy((row + starts[i]).data, (contents + first).data,
                (cu_lens[i] - first) * row.item_size());
  }
};

struct ApplyWrites {
  Grid grid;
  Rows output;
  Writes writes;
};

extern "C" void apply_writes(const ApplyWrites& a) {
  for (Int i = 0; i < a.grid.x; ++i) a.writes.apply(i, a.output[a.writes.indices[i]]);
}

struct ApplyGroupWrites {
  Grid grid;
  Tensor tables, strides;
  Writes writes;
  Tensor groups;
};

extern "C" void apply_group_writes(const ApplyGroupWrites& a) {
  for (Int i = 0; i < a.grid.x; ++i) {
    a.writes.apply(i, table_row(a.tables, a.strides, a.groups[i], a.writes.indices[i]));
  }
}

struct PreparePrefill {
  Grid grid;
  Tensor input_ids;
  Rows next_tokens;
  Int num_lookahead;
  Tensor idx_mapping, query_start_loc;
  Rows all_token_ids;
  Tensor prefill_lens, num_computed;
};

extern "C" void prepare_prefill(const PreparePrefill& a) {
  for (Int r = 0; r < a.grid.x; ++r) {
    const Int slot = a.idx_mapping[r], length = a.prefill_lens[slot];
    Int next = a.num_computed[slot];
    if (next >= length) continue;
    const Tensor tokens = a.all_token_ids[slot];
    for (Int row = a.query_start_loc[r]; row < a.query_start_loc[r + 1]; ++row) {
      a.input_ids.set(row, tokens[next++]);
    }
    for (Int i = 0; i < a.num_lookahead; ++i, ++next) {
      a.next_tokens[i].set(slot, next < length ? tokens[next] : 0);
    }
  }
}

struct PreparePositions {
  Grid grid;
  Tensor positions, seq_lens, idx_mapping, query_start_loc, num_computed;
  Int max_num_reqs;
};

extern "C" void prepare_positions(const PreparePositions& a) {
  const Int num_reqs = a.grid.x - 1;
  for (Int r = 0; r < num_reqs; ++r) {
    Int position = a.num_computed[a.idx_mapping[r]];
    for (Int row = a.query_start_loc[r]; row < a.query_start_loc[r + 1]; ++row) {
      a.positions.set(row, position++);
    }
    a.seq_lens.set(r, position);
  }
  a.seq_lens.fill(num_reqs, a.max_num_reqs, 0);
}

struct CombineTokens {
  Grid grid;
  Tensor input_ids, idx_mapping, last_sampled, query_start_loc, seq_lens, prefill_lens;
  Rows drafts;
  Tensor cu_num_logits, logits_indices;
  Int num_new;
};

extern "C" void combine_tokens(const CombineTokens& a) {
  for (Int r = 0; r < a.grid.x; ++r) {
    const Int slot = a.idx_mapping[r], first = a.cu_num_logits[r];
    const Int count = a.cu_num_logits[r + 1] - first, row = a.query_start_loc[r + 1] - count;
    for (Int i = 0; i < count; ++i) a.logits_indices.set(first + i, row + i);
    const Int decoded = a.seq_lens[r] - a.prefill_lens[slot];
    if (decoded <= 0) continue;
    if (a.num_new && decoded >= count) a.input_ids.set(row, a.last_sampled[slot]);
    for (Int i = a.num_new; i < count; ++i) a.input_ids.set(row + i, a.drafts[slot][i - a.num_new]);
  }
}

struct CountRejected {
  Grid grid;
  Tensor num_sampled, num_rejected, seq_lens, cu_num_logits, idx_mapping, prefill_lens;
};

extern "C" void count_rejected(const CountRejected& a) {
  for (Int r = 0; r < a.grid.x; ++r) {
    const bool prefilling = a.seq_lens[r] < a.prefill_lens[a.idx_mapping[r]];
    if (prefilling) a.num_sampled.set(r, 0);
    const Int num_logits = a.cu_num_logits[r + 1] - a.cu_num_logits[r];
    a.num_rejected.set(r, prefilling ? 0 : num_logits - a.num_sampled[r]);
  }
}

struct PostUpdate {
  Grid grid;
  Tensor idx_mapping, num_computed, last_sampled;
  Rows bin_counts, sampled;
  Tensor num_sampled, num_rejected, query_start_loc;
  Rows all_token_ids;
  Tensor total_lens, drafts, drafts_out;
  Int num_drafts;
};

extern "C" void post_update(const PostUpdate& a) {
  for (Int r = 0; r < a.grid.x; ++r) {
    const Int slot = a.idx_mapping[r];
    if (slot < 0) continue;
    for (Int i = 0; a.drafts && i < a.num_drafts; ++i) {
      a.drafts_out.set(slot * a.num_drafts + i, a.drafts[r * a.num_drafts + i]);
    }
    for (Int i = 0; i < a.num_sampled[r]; ++i) {
      const Int token = a.sampled[r][i], length = a.total_lens[slot];
      a.last_sampled.set(slot, token);
      a.all_token_ids[slot].set(length, token);
      a.total_lens.set(slot, length + 1);
      if (a.bin_counts.data) a.bin_counts[slot].set(token, a.bin_counts[slot][token] + 1);
    }
    const Int rows = a.query_start_loc ? a.query_start_loc[r + 1] - a.query_start_loc[r] : 0;
    a.num_computed.set(slot, a.num_computed[slot] + rows - a.num_rejected[r]);
  }
}

struct Advance {
  Grid grid;
  Tensor idx_mapping, num_computed, query_start_loc;
};

extern "C" void advance(const Advance& a) {
  for (Int r = 0; r < a.grid.x; ++r) {
    const Int slot = a.idx_mapping[r], rows = a.query_start_loc[r + 1] - a.query_start_loc[r];
    a.num_computed.set(slot, a.num_computed[slot] + rows);
  }
}

struct ExpandMapping {
  Grid grid;
  Tensor idx_mapping, expanded, local_positions, cu_num_logits;
};

extern "C" void expand_mapping(const ExpandMapping& a) {
  for (Int r = 0; r < a.grid.x; ++r) {
    for (Int first = a.cu_num_logits[r], i = first; i < a.cu_num_logits[r + 1]; ++i) {
      a.expanded.set(i, a.idx_mapping[r]);
      a.local_positions.set(i, i - first);
    }
  }
}

struct GatherBlockTables {
  Grid grid;
  Tensor idx_mapping, sources, destinations, strides;
  Rows num_blocks;
  Int num_reqs;
  Tensor num_computed, window_reach, block_sizes;
  Int mask_window;
};

extern "C" void gather_block_tables(const GatherBlockTables& a) {
  for (Int group = 0; group < a.grid.x; ++group) {
    for (Int r = 0; r < a.grid.y; ++r) {
      const Tensor to = table_row(a.destinations, a.strides, group, r);
      if (r >= a.num_reqs) {
        to.fill(0, a.strides[group], 0);
        continue;
      }
      const Int slot = a.idx_mapping[r], count = a.num_blocks[group][slot];
      std::copy_n(table_row(a.sources, a.strides, group, slot).int32s(), count, to.int32s());
      if (a.mask_window && a.window_reach[group] > 0) {
        const Int passed = (a.num_computed[slot] - a.window_reach[group]) / a.block_sizes[group];
        to.fill(0, std::min(passed, count), 0);
      }
    }
  }
}

struct ComputeSlots {
  Grid grid;
  Int max_num_tokens;
  Tensor idx_mapping, query_start_loc, positions, tables, strides, block_sizes, enabled;
  Rows slots;
  Int pad;
};

extern "C" void compute_slots(const ComputeSlots& a) {
  const Int num_reqs = a.grid.y - 1;
  for (Int group = 0; group < a.grid.x; ++group) {
    const Tensor slots = a.slots[group];
    const Int size = a.block_sizes[group];
    slots.fill(a.query_start_loc[0], a.max_num_tokens, a.pad);
    for (Int r = 0; r < num_reqs && a.enabled[group]; ++r) {
      if (a.idx_mapping[r] < 0) continue;
      const Tensor blocks = table_row(a.tables, a.strides, group, a.idx_mapping[r]);
      for (Int row = a.query_start_loc[r]; row < a.query_start_loc[r + 1]; ++row) {
        slots.set(row, blocks[a.positions[row] / size] * size + a.positions[row] % size);
      }
    }
  }
}

struct PrepareRopePositions {
  Grid grid;
  Rows positions;  // by axis
  Rows prompt_positions;
  Int axis_stride;
  Tensor deltas, idx_mapping, query_start_loc, prefill_lens, plain_positions;
  Int num_axes;
};

extern "C" void prepare_rope_positions(const PrepareRopePositions& a) {
  for (Int r = 0; r < a.grid.x; ++r) {
    const Int slot = a.idx_mapping[r], first = a.query_start_loc[r];
    for (Int row = first; row < a.query_start_loc[r + 1]; ++row) {
      const Int plain = a.plain_positions[row];
      const bool in_prompt = a.plain_positions[first] < a.prefill_lens[slot];
      for (Int axis = 0; axis < a.num_axes; ++axis) {
        const Tensor prompt = a.prompt_positions[slot] + axis * a.axis_stride;
        a.positions[axis].set(row, in_prompt ? prompt[plain] : plain + a.deltas[slot]);
      }
    }
  }
}

// A block that held recurrent states is cleared before it holds keys. Sizes are in words.
struct ZeroBlocks {
  Grid grid;
  Tensor addresses, block_strides, page_sizes;  // of each dense piece of a block
  Tensor blocks;
};

extern "C" void zero_blocks(const ZeroBlocks& a) {
  for (Int i = 0; i < a.grid.x; ++i) {
    for (Int piece = 0; piece < a.grid.y; ++piece) {
      Word* const first = reinterpret_cast<Word*>(a.addresses[piece]);
      std::fill_n(first + a.blocks[i] * a.block_strides[piece], a.page_sizes[piece], 0);
    }
  }
}
