// One key head of a recurrent layer, over the rows of one request. Nothing else reads or writes
// its channels and states, so units run side by side. See vllm_ddtree/ops/recurrent.
#pragma once

#include "launch.h"

enum Rule : Int { kNone, kSsm, kDelta };

struct Recurrence {
  Rule rule;
  Int num_channels, num_taps, num_key_heads, num_value_heads, key_size, value_size, decay_size;
  double beta_scale, decay_floor;
  Int query_at, key_at, value_at;

  static constexpr Int kUnitChannels = 256;  // for a layer without heads
  Int num_units() const { return rule ? num_key_heads : ceil_div(num_channels, kUnitChannels); }
};

struct Layer : Recurrence {
  Tensor taps, bias, rate, gate_bias, skip, windows, states;
  Int window_block, window_row, window_channel, state_block;
};

struct Inputs {
  Rows x, gate, beta;
};

INLINE Floats exp_below_zero(Floats x) { return exp2_shifted(max(splat(-100), x * kLog2E)); }

INLINE Floats softplus(Floats x) {
  // log(1 + e) is 2 atanh(s), and s is at most a third.
  const Floats e = exp_below_zero(x > 0.f ? -x : x), s = e / (2.f + e);
  Floats series = {};
  UNROLL for (Int n = 15; n > 0; n -= 2) series = series * s * s + 1.f / n;
  return max(x, Floats{}) + 2.f * s * series;
}

// Lane i is the sum of the lanes of rows[i], which are overwritten.
INLINE Floats sum_each(Floats (&rows)[kLanes]) {
  constexpr auto lanes = std::make_index_sequence<kLanes>();
  UNROLL for (Int half = kLanes / 2; half; half /= 2) {
    UNROLL for (Int i = 0; i < half; ++i) {
      rows[i] = interleave<0>(rows[i], rows[half + i], lanes) +
                interleave<kLanes / 2>(rows[i], rows[half + i], lanes);
    }
  }
  return rows[0];
}

// The sums of the lanes of a and of b, in lanes 0 and 1.
INLINE Floats sum_both(Floats a, Floats b) {
  constexpr auto lanes = std::make_index_sequence<kLanes>();
  Floats x = interleave<0>(a, b, lanes) + interleave<kLanes / 2>(a, b, lanes);
  UNROLL for (Int half = kLanes / 2; half > 1; half /= 2) {
    Floats upper = {};
    std::memcpy(&upper, reinterpret_cast<const float*>(&x) + half, half * sizeof(float));
    x += upper;
  }
  return x;
}

// Token t is the batch's row `rows[t]`. Sizes that end in `vectors` count vectors, zero-padded.
class Unit {
 public:
  const Layer& layer;
  const Int num_tokens, key_vectors, value_vectors, num_heads, first_head;

  // `parents[t]` is the token before t, or -1; null for a chain. A null `window` is all zeros.
  Unit(const Layer& layer, const Inputs& inputs, Int index, const std::vector<Int>& rows,
       const Int* parents, Tensor window)
      : layer(layer),
        num_tokens(rows.size()),
        key_vectors(ceil_div(layer.key_size, kLanes)),
        value_vectors(ceil_div(layer.value_size, kLanes)),
        num_heads(layer.rule ? layer.num_value_heads / layer.num_key_heads : 0),
        first_head(index * num_heads),
        inputs(inputs),
        rows(rows),
        num_kept(layer.num_taps - 1) {
    const auto add = [&](Int first, Int size) {
      for (Int i = 0; i < size; i += kLanes) {
        pieces.push_back({first + i, std::min(kLanes, size - i)});
      }
    };
    if (layer.rule) {
      add(layer.query_at + index * layer.key_size, layer.key_size);
      add(layer.key_at + index * layer.key_size, layer.key_size);
      for (Int head = first_head; head < first_head + num_heads; ++head) {
        add(layer.value_at + head * layer.value_size, layer.value_size);
      }
    } else {
      const Int first = index * layer.kUnitChannels;
      add(first, std::min(layer.kUnitChannels, layer.num_channels - first));
    }
    width = pieces.size();
    seen = scratch<1>((num_kept + num_tokens) * width);
    mixed = scratch<2>(num_tokens * width);
    read_inputs(window);
    convolve(parents);
    if (layer.rule == kDelta) normalise();
  }

  Floats* query(Int t) const { return mixed + t * width; }
  Floats* key(Int t) const { return query(t) + key_vectors; }
  Floats* value(Int t, Int head) const { return key(t) + key_vectors + head * value_vectors; }
  // After `gate`. Vector i of a token's decay is at i * decay_step().
  Floats* decay(Int t) const { return decays + t * (decay_step() ? key_vectors : 1); }
  Int decay_step() const { return layer.decay_size > 1; }
  float strength(Int t) const { return strengths[t / kLanes][t % kLanes]; }

  // Each token's decay and the strength of its update, for one of this unit's value heads.
  void gate(Int head) {
    head += first_head;
    const float given = layer.rate.value(head);
    const float rate = layer.rule == kSsm ? -given : std::exp(given);
    const auto decay_of = [&](Floats x) {
      const float floor = layer.decay_floor;
      return exp_below_zero(floor ? floor * sigmoid(rate * x) : -rate * softplus(x));
    };
    skip = layer.skip ? layer.skip.value(head) : 0;
    decays = scratch<3>(num_tokens * key_vectors);
    strengths = scratch<4>(ceil_div(num_tokens, kLanes));
    const Int size = layer.decay_size, first = head * size;
    for (Int block = 0; block < num_tokens; block += kLanes) {
      const Int count = std::min(kLanes, num_tokens - block);
      Floats x = {}, beta = {};
      for (Int i = 0; i < count; ++i) {
        x[i] = inputs.gate[rows[block + i]].value(first);
        if (layer.rule == kDelta) beta[i] = inputs.beta[rows[block + i]].value(head);
      }
      x += layer.gate_bias.value(first);
      strengths[block / kLanes] =
          layer.rule == kDelta ? float(layer.beta_scale) * sigmoid(beta) : softplus(x);
      const Floats whole = decay_of(x);
      for (Int i = 0; i < count && !decay_step(); ++i) *decay(block + i) = splat(whole[i]);
    }
    for (Int t = 0; t < num_tokens && decay_step(); ++t) {
      for (Int i = 0; i < size; i += kLanes) {
        const Floats x = inputs.gate[rows[t]].load(first + i, size - i);
        decay(t)[i / kLanes] = decay_of(x + layer.gate_bias.load(first + i, size - i));
      }
    }
  }

  // A tile is kLanes rows of a head's state, each of `key_vectors`.
  Tensor tile_in(Int block, Int head, Int tile) const {
    const Int row = (first_head + head) * layer.value_size + tile * kLanes;
    return layer.states + (block * layer.state_block + row * layer.key_size);
  }
  Int tile_rows(Int tile) const { return std::min(kLanes, layer.value_size - tile * kLanes); }
  // Whether the cache holds this tile just as `staged_tile` would.
  bool is_direct(Int tile) const {
    return layer.states.dtype == kFp32 && layer.key_size % kLanes == 0 && tile_rows(tile) == kLanes;
  }
  float* staged_tile() const { return reinterpret_cast<float*>(scratch<5>(kLanes * key_vectors)); }
  // Block -1 is all zeros.
  const float* load_tile(Int block, Int head, Int tile) const {
    const Tensor from = tile_in(block, head, tile);
    if (block >= 0 && is_direct(tile)) return from.floats();
    Floats* to = reinterpret_cast<Floats*>(staged_tile());
    const Int count = block < 0 ? 0 : tile_rows(tile), size = layer.key_size, vectors = key_vectors;
    for (Int row = 0; row < count; ++row) {
      for (Int i = 0; i < vectors; ++i) {
        to[row * vectors + i] = from.load(row * size + i * kLanes, size - i * kLanes);
      }
    }
    std::fill(to + count * vectors, to + kLanes * vectors, Floats{});
    return reinterpret_cast<float*>(to);
  }
  void store_staged_tile(Int block, Int head, Int tile) const {
    const Floats* from = reinterpret_cast<Floats*>(staged_tile());
    const Tensor to = tile_in(block, head, tile);
    const Int count = tile_rows(tile), size = layer.key_size, vectors = key_vectors;
    for (Int row = 0; row < count; ++row) {
      for (Int i = 0; i < vectors; ++i) {
        to.store(row * size + i * kLanes, from[row * vectors + i], size - i * kLanes);
      }
    }
  }

  // After `gate`. One vector of the head's output, to which this adds Mamba2's skip term.
  void store_output(Rows out, Int t, Int head, Int tile, Floats x) const {
    x += skip * value(t, head)[tile];
    const Int first = (first_head + head) * layer.value_size + tile * kLanes;
    out[rows[t]].store(first, x, tile_rows(tile));
  }
  // For a layer without heads.
  void store_convolved(Rows out) const {
    for (Int t = 0; t < num_tokens; ++t) {
      const Tensor to = out[rows[t]];
      for (Int p = 0; p < width; ++p) to.store(pieces[p].first, query(t)[p], pieces[p].size);
    }
  }

  // The window after token t of a chain, and then the inputs of `num_more` tokens.
  void store_window(Int block, Int t, Int num_more = 0) const {
    for (Int row = 0; row < num_kept + num_more; ++row) {
      const Tensor to = layer.windows + (block * layer.window_block + row * layer.window_row);
      for (Int p = 0; p < width; ++p) {
        const auto [first, size] = pieces[p];
        const Floats x = seen[(t + 1 + row) * width + p];
        if (layer.window_channel == 1) to.store(first, x, size);
        for (Int i = 0; i < size && layer.window_channel != 1; ++i) {
          to.set_value((first + i) * layer.window_channel, x[i]);
        }
      }
    }
  }

 private:
  struct Piece {
    Int first, size;  // channels
  };

  void read_inputs(Tensor window) {
    for (Int p = 0; p < width; ++p) {
      const auto [first, size] = pieces[p];
      for (Int row = 0; row < num_kept; ++row) {
        const Tensor from = window + row * layer.window_row;
        Floats x = window && layer.window_channel == 1 ? from.load(first, size) : Floats{};
        for (Int i = 0; window && i < size && layer.window_channel != 1; ++i) {
          x[i] = from.value((first + i) * layer.window_channel);
        }
        seen[row * width + p] = x;
      }
    }
    for (Int t = 0; t < num_tokens; ++t) {
      const Tensor from = inputs.x[rows[t]];
      Floats* to = seen + (num_kept + t) * width;
      for (Int p = 0; p < width; ++p) to[p] = from.load(pieces[p].first, pieces[p].size);
    }
  }

  void convolve(const Int* parents) {
    const Int num_taps = layer.num_taps;
    // Each piece's bias and taps, the newest first.
    Floats* weights = scratch<3>((width + 1) * (num_taps + 1));
    Floats* stored = weights + width * (num_taps + 1);
    for (Int p = 0; p < width; ++p) {
      const auto [first, size] = pieces[p];
      Floats* own = weights + p * (num_taps + 1);
      own[0] = layer.bias ? layer.bias.load(first, size) : Floats{};
      for (Int i = 0; i < num_taps; ++i) {
        const Int left = size * num_taps - i * kLanes;
        stored[i] = left > 0 ? layer.taps.load(first * num_taps + i * kLanes, left) : Floats{};
      }
      const float* by_channel = reinterpret_cast<float*>(stored);
      for (Int tap = 0; tap < num_taps; ++tap) {
        Floats x;
        UNROLL for (Int i = 0; i < kLanes; ++i) x[i] = by_channel[i * num_taps + tap];
        own[num_taps - tap] = x;
      }
    }
    std::vector<const Floats*> taken(num_taps);
    for (Int t = 0; t < num_tokens; ++t) {
      for (Int back = 0, at = t; back < num_taps; ++back) {
        taken[back] = seen + (num_kept + at) * width;
        at = parents && at > 0 ? parents[at] : at - 1;
      }
      for (Int p = 0; p < width; ++p) {
        const Floats* own = weights + p * (num_taps + 1);
        Floats x = own[0];
        for (Int back = 0; back < num_taps; ++back) x += own[1 + back] * taken[back][p];
        query(t)[p] = layer.rule ? x * sigmoid(x) : x;
      }
    }
  }

  void normalise() {
    for (Int t = 0; t < num_tokens; ++t) {
      Floats q = {}, k = {};
      for (Int i = 0; i < key_vectors; ++i) {
        q += query(t)[i] * query(t)[i], k += key(t)[i] * key(t)[i];
      }
      const Floats squares = sum_both(q, k) + 1e-6f;
      const float q_scale = 1 / std::sqrt(squares[0] * layer.key_size);
      const float k_scale = 1 / std::sqrt(squares[1]);
      for (Int i = 0; i < key_vectors; ++i) query(t)[i] *= q_scale, key(t)[i] *= k_scale;
    }
  }

  const Inputs& inputs;
  const std::vector<Int>& rows;
  const Int num_kept;         // inputs in a window
  std::vector<Piece> pieces;  // a vector each: the query, the key, then each value
  Int width;
  Floats *seen, *mixed;  // by row: the window and the tokens; the tokens after the convolution
  Floats *decays, *strengths;
  float skip;
};
