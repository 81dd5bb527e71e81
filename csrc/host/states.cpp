// The kernels with which vLLM keeps track of recurrent states, and moves them between blocks.
#include "launch.h"

// Every layer's window and state, as vLLM describes them. Strides are in bytes.
struct States {
  Tensor block_tables;
  Int table_stride;
  Tensor addresses, block_strides, item_sizes, inner_sizes, window_rows, groups;
  Tensor channel_counts, channel_strides;
  Int channels_first;

  // A window moves up by `bias` rows. A state comes from `bias` columns further on.
  void copy(Int i, Int slot, Int source, Int target, Int bias) const {
    const Tensor blocks = {reinterpret_cast<char*>(block_tables[groups[i]]), kInt32};
    const auto at = [&](Int column) {
      const Int block = blocks[slot * table_stride + column];
      return reinterpret_cast<char*>(addresses[i]) + block * block_strides[i];
    };
    const Int item = item_sizes[i], inner = inner_sizes[i] * item, kept = window_rows[i] - bias;
    if (!window_rows[i]) {
      std::memmove(at(target), at(source + bias), inner);
    } else if (!channels_first) {
      std::memmove(at(target), at(source) + bias * inner, kept * inner);
    } else {
      for (Int c = 0, stride = channel_strides[i]; c < channel_counts[i]; ++c) {
        std::memmove(at(target) + c * stride, at(source) + c * stride + bias * item, kept * item);
      }
    }
  }
};

struct PlanMoves {
  Grid grid;
  Tensor idx_mapping, columns, num_computed, query_start_loc, num_accepted, sources, biases;
  Int num_reqs, block_size;
};

extern "C" void plan_moves(const PlanMoves& a) {
  for (Int r = 0; r < a.num_reqs; ++r) {
    const Int slot = a.idx_mapping[r];
    if (slot < 0) continue;
    const Int length = a.num_computed[slot] + a.query_start_loc[r + 1] - a.query_start_loc[r];
    const Int source = a.columns[slot], target = ceil_div(length, a.block_size) - 1;
    a.sources.set(slot, source);
    a.biases.set(slot, std::max<Int>(a.num_accepted[slot] - 1, 0));
    a.columns.set(slot, target);
    if (source >= 0 && source != target) a.num_accepted.set(slot, 1);
  }
}

struct MoveStates {
  Grid grid;
  Tensor idx_mapping, columns, sources, biases;
  States states;
};

extern "C" void move_states(const MoveStates& a) {
  for (Int r = 0; r < a.grid.x; ++r) {
    const Int slot = a.idx_mapping[r];
    if (slot < 0 || a.sources[slot] < 0 || a.sources[slot] == a.columns[slot]) continue;
    for (Int i = 0; i < a.grid.y; ++i) {
      a.states.copy(i, slot, a.sources[slot], a.columns[slot], a.biases[slot]);
    }
  }
}

struct KeepBoundaries {
  Grid grid;
  Tensor idx_mapping, columns, num_computed, num_accepted, num_accepted_out;
  Int block_size;
  States states;
};

extern "C" void keep_boundaries(const KeepBoundaries& a) {
  for (Int r = 0; r < a.grid.x; ++r) {
    const Int slot = a.idx_mapping[r];
    if (slot < 0) continue;
    const Int num_blocks = a.num_computed[slot] / a.block_size, target = num_blocks - 1;
    const Int bias = num_blocks * a.block_size - (a.num_computed[slot] - a.num_accepted[slot] + 1);
    if (bias < 0) continue;  // the accepted tokens completed no block
    if (a.columns[slot] == target) a.num_accepted_out.set(slot, 1);
    for (Int i = 0; i < a.grid.y && (a.columns[slot] != target || bias); ++i) {
      a.states.copy(i, slot, a.columns[slot], target, bias);
    }
  }
}

struct CountAccepted {
  Grid grid;
  Tensor idx_mapping, num_sampled, num_accepted;
};

extern "C" void count_accepted(const CountAccepted& a) {
  for (Int r = 0; r < a.grid.x; ++r) {
    const Int slot = a.idx_mapping[r];
    if (slot >= 0) a.num_accepted.set(slot, std::max<Int>(a.num_sampled[r], 1));
  }
}
