// vLLM's logits processors, in place.
#include "logits.h"

// Replaces each vector x of a row by change(x, its first token).
template <class Change>
static INLINE void update(Tensor row, Int size, Change change) {
  for (Int i = 0; i < size; i += kLanes) {
    row.store(i, change(row.load(i, size - i), i), size - i);
  }
}

// The lanes whose bit is set in a packed mask, for the tokens from `first` on.
static INLINE Ints is_set(Tensor mask, Int first) {
  return ((Ints{} + mask.int32s()[first / 32]) >> (lane_ids() + int32_t(first % 32)) & 1) != 0;
}

struct BySlot {
  Grid grid;
  Rows logits;
  Tensor idx_mapping, values;
  Int vocab_size;
};

extern "C" void temperature(const BySlot& a) {
  for_rows(a.grid.x, [&](Int r) {
    const float value = a.values.value(a.idx_mapping[r]);
    if (value == 0 || value == 1) return;
    update(a.logits[r], a.vocab_size, [=](Floats x, Int) { return x / value; });
  });
}

extern "C" void min_p(const BySlot& a) {
  for_rows(a.grid.x, [&](Int r) {
    const float value = a.values.value(a.idx_mapping[r]);
    if (value == 0) return;
    const float floor = Logits(a.logits[r], a.vocab_size).top + std::log(value);
    update(a.logits[r], a.vocab_size,
           [=](Floats x, Int) { return x < floor ? splat(-INFINITY) : x; });
  });
}

struct Penalties {
  Grid grid;
  Rows logits;
  Tensor idx_mapping, input_ids, local_positions, repetition, frequency, presence;
  Rows prompt_mask, output_counts;
  Int vocab_size;
};

extern "C" void penalties(const Penalties& a) {
  for_rows(a.grid.x, [&](Int r) {
    const Int slot = a.idx_mapping[r];
    const float repetition = a.repetition.value(slot), inverse = 1 / repetition;
    const float frequency = a.frequency.value(slot), presence = a.presence.value(slot);
    if (repetition == 1 && frequency == 0 && presence == 0) return;
    int32_t* counts = reinterpret_cast<int32_t*>(scratch<0>(ceil_div(a.vocab_size, kLanes)));
    std::copy_n(a.output_counts[slot].int32s(), a.vocab_size, counts);
    for (Int row = r - a.local_positions[r] + 1; row <= r; ++row) {
      const Int token = a.input_ids[row];
      if (0 <= token && token < a.vocab_size) ++counts[token];
    }
    const Tensor prompt = a.prompt_mask[slot];
    update(a.logits[r], a.vocab_size, [=](Floats x, Int first) {
      const Ints count = read<Ints>(counts + first);
      x = (count > 0) | is_set(prompt, first) ? x * (x > 0 ? splat(inverse) : repetition) : x;
      return count > 0 ? x - frequency * __builtin_convertvector(count, Floats) - presence : x;
    });
  });
}

struct CountTokens {
  Grid grid;
  Tensor idx_mapping;
  Rows all_token_ids;
  Tensor prompt_lens, prefill_lens;
  Rows prompt_mask, output_counts;
};

extern "C" void count_tokens(const CountTokens& a) {
  for (Int r = 0; r < a.grid.x; ++r) {
    const Int slot = a.idx_mapping[r];
    for (Int i = 0; i < a.prefill_lens[slot]; ++i) {
      const Int token = a.all_token_ids[slot][i];
      if (i < a.prompt_lens[slot]) {
        a.prompt_mask[slot].int32s()[token / 32] |= Word(1) << token % 32;
      } else {
        ++a.output_counts[slot].int32s()[token];
      }
    }
  }
}

struct Grammar {
  Grid grid;
  Rows logits;
  Tensor mask_rows, cu_num_logits;
  Rows masks;
  Int vocab_size, masks_per_req;
};

extern "C" void grammar(const Grammar& a) {
  for_rows(a.grid.x, [&](Int i) {
    const Int req = a.mask_rows[i] / a.masks_per_req;
    const Int r = a.cu_num_logits[req] + a.mask_rows[i] % a.masks_per_req;
    if (r >= a.cu_num_logits[req + 1]) return;
    const Tensor mask = a.masks[i];
    const Int covered = 32 * a.masks.stride;
    update(a.logits[r], a.vocab_size, [=](Floats x, Int first) {
      return first < covered ? (is_set(mask, first) ? x : splat(-INFINITY)) : splat(-INFINITY);
    });
  });
}

struct Bias {
  Grid grid;
  Rows logits;
  Int vocab_size;
  Tensor idx_mapping, num_allowed;
  Rows allowed;
  Tensor num_biased;
  Rows biased, biases;
  Tensor positions, min_lens, num_stops, restore;
  Rows stops;
  Int may_restore;
};

static std::vector<float> gather(Tensor row, Tensor tokens, Int count) {
  std::vector<float> values(count);
  for (Int i = 0; i < count; ++i) values[i] = row.value(tokens[i]);
  return values;
}

extern "C" void bias(const Bias& a) {
  for_rows(a.grid.x, [&](Int r) {
    const Int slot = a.idx_mapping[r];
    const Tensor row = a.logits[r];
    if (const Int count = a.num_allowed[slot]) {
      const std::vector<float> kept = gather(row, a.allowed[slot], count);
      update(row, a.vocab_size, [](Floats, Int) { return splat(-INFINITY); });
      for (Int i = 0; i < count; ++i) row.set_value(a.allowed[slot][i], kept[i]);
    }
    for (Int i = 0; i < a.num_biased[slot]; ++i) {
      const Int token = a.biased[slot][i];
      row.set_value(token, row.value(token) + a.biases[slot].value(i));
    }
    if (a.positions[r] + 1 >= a.min_lens[slot]) return;
    const Int count = a.num_stops[slot];
    const std::vector<float> stops = gather(row, a.stops[slot], count);
    for (Int i = 0; i < count; ++i) row.set_value(a.stops[slot][i], -INFINITY);
    // A grammar may allow nothing but a stop.
    if (a.may_restore && a.restore[slot] && Logits(row, a.vocab_size).top == -INFINITY) {
      for (Int i = 0; i < count; ++i) {
        if (std::isfinite(stops[i])) row.set_value(a.stops[slot][i], stops[i]);
      }
    }
  });
}

struct BadWords {
  Grid grid;
  Rows logits;
  Tensor idx_mapping;
  Rows words, offsets;
  Tensor num_words;
  Rows all_token_ids;
  Tensor prompt_lens, total_lens, input_ids, local_positions;
};

extern "C" void bad_words(const BadWords& a) {
  for (Int r = 0; r < a.grid.x; ++r) {
    const Int slot = a.idx_mapping[r], num_drafts = a.local_positions[r];
    const Int length = a.total_lens[slot] + num_drafts;
    const auto earlier = [&](Int back) {
      return back <= num_drafts ? a.input_ids[r + 1 - back] : a.all_token_ids[slot][length - back];
    };
    for (Int w = 0; w < a.num_words[slot]; ++w) {
      const Int last = a.offsets[slot][w + 1] - 1, prefix = last - a.offsets[slot][w];
      bool match = prefix <= length - a.prompt_lens[slot];
      for (Int back = 1; match && back <= prefix; ++back) {
        match = earlier(back) == a.words[slot][last - back];
      }
      if (match) a.logits[r].set_value(a.words[slot][last], -INFINITY);
    }
  }
}
