// Recurrent layers over trees and chains. See vllm_ddtree/ops/recurrent.
#include <numeric>

#include "recurrent_unit.h"

namespace {

struct Lengths {
  Int num_reqs;
  Tensor query_start_loc, seq_lens;
  Int block_size;

  std::vector<Int> rows(Int req) const {
    std::vector<Int> found(query_start_loc[req + 1] - query_start_loc[req]);
    std::iota(found.begin(), found.end(), query_start_loc[req]);
    return found;
  }
  Int num_before(Int req) const {
    return seq_lens[req] - (query_start_loc[req + 1] - query_start_loc[req]);
  }
  Int column(Int req) const { return (seq_lens[req] - 1) / block_size; }
};

struct Step {
  Layer layer;
  Inputs inputs;
  Rows out, block_table;
  Lengths lengths;
};

// Fetches the tile that follows one, a little at each call, while the arithmetic goes on.
struct Prefetch {
  const char *next, *end;

  Prefetch(const Unit& unit, Int block, Int head, Int tile)
      : next(unit.tile_in(std::max<Int>(block, 0), head, tile + 1).data),
        end(unit.tile_in(std::max<Int>(block, 0), head, tile + 2).data) {}
  INLINE void lines(Int count) {
    for (; count && next < end; --count, next += 64) __builtin_prefetch(next, 0, 2);
  }
};

// One token on one tile: to = from * decay + update * key. Returns the rows' products with the
// query, if they are wanted. kVectors is the unit's `key_vectors`, or 0 if that is not a constant.
template <Int kVectors, bool kOutput>
Floats step_tile(const Unit& unit, Int t, Floats update, const float* from, float* to,
                 Prefetch& shared) {
  const Int size = (kVectors ? kVectors : unit.key_vectors) * kLanes, step = unit.decay_step();
  const Floats *query = unit.query(t), *key = unit.key(t), *decay = unit.decay(t);
  const Int num_lines = ceil_div(kLanes, 2 * unit.num_tokens);
  Prefetch prefetch = shared;
  if (unit.layer.rule == kDelta) {
    Floats sums[kLanes] = {};
    for (Int i = 0; i < size / kLanes; ++i) {
      const Floats k = key[i] * decay[i * step];
      prefetch.lines(num_lines);
      UNROLL for (Int r = 0; r < kLanes; ++r) {
        sums[r] += read<Floats>(from + r * size + i * kLanes) * k;
      }
    }
    update -= sum_each(sums);
  }
  float by_row[kLanes];
  write(by_row, update * unit.strength(t));
  Floats sums[kLanes] = {};
  for (Int i = 0; i < size / kLanes; ++i) {
    const Floats q = query[i], k = key[i], d = decay[i * step];
    prefetch.lines(num_lines);
    UNROLL for (Int r = 0; r < kLanes; ++r) {
      const Floats x = read<Floats>(from + r * size + i * kLanes) * d + by_row[r] * k;
      write(to + r * size + i * kLanes, x);
      if (kOutput) sums[r] += x * q;
    }
  }
  shared = prefetch;
  return kOutput ? sum_each(sums) : Floats{};
}

constexpr Int kUsualVectors = 128 / kLanes;  // every published model has keys of 128

// The plain recurrence. The state after token t goes to `targets[t]`, unless that is 0.
template <bool kOutput>
void scan(Unit& unit, Int source, const std::vector<Int>& targets, Rows out = {}) {
  const auto step = unit.key_vectors == kUsualVectors ? step_tile<kUsualVectors, kOutput>
                                                      : step_tile<0, kOutput>;
  for (Int head = 0; head < unit.num_heads; ++head) {
    unit.gate(head);
    for (Int tile = 0; tile < unit.value_vectors; ++tile) {
      const float* state = unit.load_tile(source, head, tile);
      float* staged = unit.staged_tile();
      Prefetch prefetch(unit, source, head, tile);
      for (Int t = 0; t < unit.num_tokens; ++t) {
        const bool is_direct = targets[t] && unit.is_direct(tile);
        float* next = is_direct ? unit.tile_in(targets[t], head, tile).floats() : staged;
        const Floats output = step(unit, t, unit.value(t, head)[tile], state, next, prefetch);
        state = next;
        if (kOutput) unit.store_output(out, t, head, tile, output);
        if (targets[t] && !is_direct) unit.store_staged_tile(targets[t], head, tile);
      }
    }
  }
}

// products[c * stride] = a tile's rows times probe c, for the kGroups * kLanes probes that
// `by_channel` holds: [group][key channel].
template <Int kVectors, Int kGroups>
void multiply(const float* tile, Int key_vectors, const Floats* by_channel, Prefetch& shared,
              Floats* products, Int stride) {
  constexpr Int kRows = kLanes / kGroups;
  const Int size = (kVectors ? kVectors : key_vectors) * kLanes;
  Prefetch prefetch = shared;
  Floats by_row[kGroups][kLanes];
  for (Int first = 0; first < kLanes; first += kRows) {
    const float* rows = tile + first * size;
    Floats sums[kGroups][kRows] = {};
    for (Int i = 0; i < size; ++i) {
      if (i % 2 == 0) prefetch.lines(1);
      UNROLL for (Int r = 0; r < kRows; ++r) {
        UNROLL for (Int g = 0; g < kGroups; ++g) {
          sums[g][r] += rows[r * size + i] * by_channel[g * size + i];
        }
      }
    }
    UNROLL for (Int g = 0; g < kGroups; ++g) {
      UNROLL for (Int r = 0; r < kRows; ++r) by_row[g][first + r] = sums[g][r];
    }
  }
  shared = prefetch;
  for (Int g = 0; g < kGroups; ++g) {
    transpose(by_row[g]);
    for (Int c = 0; c < kLanes; ++c) products[(g * kLanes + c) * stride] = by_row[g][c];
  }
}

// A node's state is the stored one, decayed, plus one outer product for each ancestor. So its query
// and its key meet each ancestor's key, and then, as probes, the stored state.
//
// Decays by channel go into the probes as they are carried up. One decay a head is only a factor,
// so the heads of a unit then share their probes.
struct Probes {
  Int num_groups;
  Floats* by_channel;                          // the queries, and then the keys
  std::vector<std::pair<float, float>> pairs;  // each node's, from itself up to the root

  void make(const Unit& unit, const std::vector<Int>& parents) {
    const Int n = unit.num_tokens, keys = unit.key_vectors;
    num_groups = ceil_div(unit.layer.rule == kDelta ? 2 * n : n, kLanes);
    Floats* probes = scratch<6>((2 * n + kLanes) * keys);
    std::fill(probes + 2 * n * keys, probes + (2 * n + kLanes) * keys, Floats{});
    pairs.clear();
    for (Int t = 0; t < n; ++t) {
      Floats *query = probes + t * keys, *key = probes + (n + t) * keys;
      std::copy_n(unit.query(t), keys, query), std::copy_n(unit.key(t), keys, key);
      for (Int at = t; at >= 0; at = parents[at]) {
        Floats q = {}, k = {};
        const Floats *other = unit.key(at), *decay = unit.decay(at);
        for (Int i = 0; i < keys; ++i) q += query[i] * other[i], k += key[i] * other[i];
        for (Int i = 0, end = unit.decay_step() * keys; i < end; ++i) {
          query[i] *= decay[i], key[i] *= decay[i];
        }
        const Floats sums = sum_both(q, k);
        pairs.emplace_back(sums[0], sums[1]);
      }
    }
    by_channel = scratch<7>(num_groups * keys * kLanes);
    for (Int group = 0; group < num_groups; ++group) {
      for (Int i = 0; i < keys; ++i) {
        Floats square[kLanes];
        UNROLL for (Int c = 0; c < kLanes; ++c) square[c] = probes[(group * kLanes + c) * keys + i];
        transpose(square);
        std::copy_n(square, kLanes, by_channel + (group * keys + i) * kLanes);
      }
    }
  }
};

void score(Unit& unit, Int head, Int block, const std::vector<Int>& parents, Rows out) {
  const Int n = unit.num_tokens, keys = unit.key_vectors, values = unit.value_vectors;
  static thread_local Probes kept;
  Probes& probes = kept;
  unit.gate(head);
  if (head == 0 || unit.decay_step()) probes.make(unit, parents);

  const auto one_group = keys == kUsualVectors ? multiply<kUsualVectors, 1> : multiply<0, 1>;
  const auto two_groups = keys == kUsualVectors ? multiply<kUsualVectors, 2> : multiply<0, 2>;
  Floats* products = scratch<8>((2 * n + kLanes) * values);
  for (Int tile = 0; tile < values; ++tile) {
    const float* state = unit.load_tile(block, head, tile);
    Prefetch prefetch(unit, block, head, tile);
    for (Int group = 0; group < probes.num_groups; group += 2) {
      (group + 1 < probes.num_groups ? two_groups : one_group)(
          state, keys, probes.by_channel + group * keys * kLanes, prefetch,
          products + group * kLanes * values + tile, values);
    }
  }

  // Parents come first, so this is forward substitution. An update replaces its key's product.
  struct Ancestor {
    const Floats* update;
    float read, recall;
  };
  std::vector<Ancestor> ancestors;
  const auto factor = [&](Int t) { return unit.decay_step() ? 1.f : (*unit.decay(t))[0]; };
  const bool is_delta = unit.layer.rule == kDelta;
  auto pair = probes.pairs.begin();
  for (Int t = 0; t < n; ++t) {
    const float own = pair++->first, strength = unit.strength(t);
    float decay = factor(t);
    ancestors.clear();
    for (Int at = parents[t]; at >= 0; decay *= factor(at), at = parents[at], ++pair) {
      const auto [read, recall] = *pair;
      ancestors.push_back({products + (n + at) * values, decay * read, decay * recall});
    }
    for (Int i = 0; i < values; ++i) {
      Floats& update = products[(n + t) * values + i];
      Floats output = decay * products[t * values + i], known = decay * update;
      for (const Ancestor& one : ancestors) {
        output += one.read * one.update[i], known += one.recall * one.update[i];
      }
      update = strength * (unit.value(t, head)[i] - (is_delta ? known : Floats{}));
      unit.store_output(out, t, head, i, output + own * update);
    }
  }
}

Inputs in_record(const Recurrence& shape, Rows record) {
  const Tensor gate = record.data + shape.num_channels;
  const Tensor beta = gate + shape.num_value_heads * shape.decay_size;
  return {record, {gate, record.stride}, {beta, record.stride}};
}

void copy_row(Tensor from, Tensor to, Int size) {
  for (Int i = 0; i < size; i += kLanes) to.store(i, from.load(i, size - i), size - i);
}

}  // namespace

struct Verify : Step {
  Rows record;
  Tensor parent_rows;
};

extern "C" void verify(const Verify& a) {
  const Layer& layer = a.layer;
  const Inputs record = in_record(layer, a.record);
  const Int num_units = layer.num_units(), heads = layer.num_value_heads;
#pragma omp parallel
  {
#pragma omp for nowait
    for (Int row = 0; row < a.lengths.query_start_loc[a.lengths.num_reqs]; ++row) {
      copy_row(a.inputs.x[row], record.x[row], layer.num_channels);
      copy_row(a.inputs.gate[row], record.gate[row], heads * layer.decay_size);
      copy_row(a.inputs.beta[row], record.beta[row], layer.rule == kDelta ? heads : 0);
    }
#pragma omp for schedule(dynamic) nowait
    for (Int task = 0; task < a.lengths.num_reqs * num_units; ++task) {
      const Int req = task / num_units;
      const std::vector<Int> rows = a.lengths.rows(req);
      if (rows.empty()) continue;
      // A dummy run's parents are stale, and may lie before its request.
      std::vector<Int> parents = {-1};
      for (size_t t = 1; t < rows.size(); ++t) {
        parents.push_back(std::max<Int>(a.parent_rows[rows[t]] - rows[0], 0));
      }
      const Int block = a.block_table[req][a.lengths.column(req)];
      const Tensor window = layer.windows + block * layer.window_block;
      Unit unit(layer, a.inputs, task % num_units, rows, parents.data(), window);
      for (Int head = 0; head < unit.num_heads; ++head) score(unit, head, block, parents, a.out);
      if (!layer.rule) unit.store_convolved(a.out);
    }
  }
}

struct Commit {
  Layer first;
  Rows record, table;
  Int num_layers;
  Lengths lengths;
  Tensor source_rows, num_sampled;
};

extern "C" void commit(const Commit& a) {
  const Int num_units = a.first.num_units(), each_layer = a.lengths.num_reqs * num_units;
#pragma omp parallel for schedule(dynamic)
  for (Int task = 0; task < a.num_layers * each_layer; ++task) {
    const Int req = task % each_layer / num_units;
    std::vector<Int> path = a.lengths.rows(req);
    path.resize(std::min<Int>(path.size(), a.num_sampled[req]));
    if (path.empty()) continue;

    const Tensor described = a.table[task / each_layer];  // a row of StateTable.rows
    Layer layer = a.first;
    Rows record = a.record;
    Tensor blocks = {nullptr, kInt32};
    Int field = 0;
    for (Tensor* tensor : {&layer.taps, &layer.bias, &layer.rate, &layer.gate_bias, &layer.skip,
                           &layer.windows, &layer.states, &record.data, &blocks}) {
      tensor->data = reinterpret_cast<char*>(described[field++]);
    }
    blocks = blocks + req * described[field];

    std::vector<Int> targets(path.size());
    for (size_t t = 0; t < path.size(); ++t) {
      const Int position = a.lengths.num_before(req) + t, size = a.lengths.block_size;
      path[t] = a.source_rows[path[t]];
      if (t + 1 == path.size() || (position + 1) % size == 0) targets[t] = blocks[position / size];
    }
    const Int source = blocks[a.lengths.column(req)];
    const Inputs inputs = in_record(layer, record);
    Unit unit(layer, inputs, task % num_units, path, nullptr,
              layer.windows + source * layer.window_block);
    scan<false>(unit, source, targets);
    for (size_t t = 0; t < path.size(); ++t) {
      if (targets[t]) unit.store_window(targets[t], t);
    }
  }
}

struct Advance : Step {
  Tensor num_accepted, num_drafts;
};

extern "C" void advance(const Advance& a) {
  const Layer& layer = a.layer;
  const Int num_units = layer.num_units();
#pragma omp parallel for schedule(dynamic)
  for (Int task = 0; task < a.lengths.num_reqs * num_units; ++task) {
    const Int req = task / num_units;
    const std::vector<Int> rows = a.lengths.rows(req);
    if (rows.empty()) continue;
    const Tensor blocks = a.block_table[req] + a.lengths.column(req);
    const Int offset = a.num_accepted ? a.num_accepted[req] - 1 : 0, last = rows.size() - 1;
    const bool is_fresh = !a.lengths.num_before(req);
    const bool has_drafts = a.num_drafts && a.num_drafts[req] > 0;

    std::vector<Int> targets(rows.size());
    for (Int t = has_drafts ? 0 : last; t <= last; ++t) targets[t] = blocks[has_drafts ? t : 0];
    const Tensor window =
        layer.windows + (blocks[0] * layer.window_block + offset * layer.window_row);
    Unit unit(layer, a.inputs, task % num_units, rows, nullptr, is_fresh ? Tensor{} : window);
    scan<true>(unit, is_fresh ? -1 : blocks[offset], targets, a.out);
    if (!layer.rule) unit.store_convolved(a.out);
    if (blocks[0]) unit.store_window(blocks[0], has_drafts ? 0 : last, has_drafts ? last : 0);
  }
}
