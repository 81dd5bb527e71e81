// The inner loops of paged attention.
//
// A vector's lanes hold the (row, head) queries that share a KV head, so keys and values are only
// ever broadcast and the softmax needs no sum across lanes. A lane adds its keys one by one, and
// rescales only by powers of two. So its bits do not depend on the batch, the thread count, or
// the masked keys between its own: a tree node gets exactly what plain decoding would give it.
#pragma once

#include "attention.h"

constexpr Int kTile = 32;       // keys staged at once
constexpr Int kMaxVectors = 3;  // query vectors that share one pass over the keys

// total[r][v] += scalars[r * kRowStride + k * kStep] * vectors[k][v] for each k < count.
template <bool kPairs, Int kRowStride, Int kStep, Int kRows, Int kVectors>
INLINE void accumulate(Floats (&total)[kRows][kVectors], const float* scalars,
                       const Floats* vectors, Int count) {
#pragma GCC unroll 1
  for (Int k = 0; k < count; ++k, scalars += kStep, vectors += kVectors) {
    UNROLL for (Int r = 0; r < kRows; ++r) {
      UNROLL for (Int v = 0; v < kVectors; ++v) {
        const float* scalar = scalars + r * kRowStride;
        total[r][v] = kPairs ? pair_dot(total[r][v], Words(vectors[v]), read<Word>(scalar))
                             : total[r][v] + vectors[v] * *scalar;
      }
    }
  }
}

// One pass of kVectors query vectors over the keys of one request and KV head.
template <Int kVectors>
class Pass {
 public:
  Pass(const Attention& a, const Request& req, Int head, Int first_vector)
      : a(a), req(req), head(head), first_query(first_vector * kLanes),
        num_queries(std::min(kVectors * kLanes, req.num_rows * a.group() - first_query)),
        pairs(kHasPairDot && a.query.dtype == kBf16 && a.keys.data.dtype == kBf16 &&
              a.keys.size % (2 * kLanes) == 0),
        key_chunks(ceil_div(a.keys.size, pairs ? 2 * kLanes : kLanes)),
        value_chunks(ceil_div(a.values.size, kLanes)),
        end(req.end(a, first_vector + kVectors - 1)) {
    queries = scratch<0>((key_chunks + value_chunks) * (kLanes * kVectors + kTile));
    result = queries + key_chunks * kLanes * kVectors;
    keys = result + value_chunks * kLanes * kVectors;
    values = keys + key_chunks * kTile;
  }

  void run() {
    load_queries();
    Int first = a.suffix_only ? req.prefix : 0;
    if (a.window) first = std::max(first, std::min(req.prefix, min_position - a.window + 1));
    locate(first);
    for (; first < end; first += kTile) {
      const Int count = std::min(kTile, end - first);
      const Dtype dtype = a.keys.data.dtype;
      stage(keys, key_rows, count, pairs ? kFp32 : dtype, a.keys.size / (pairs ? 2 : 1));
      stage(values, value_rows, count, dtype, a.values.size);
      locate(first + kTile);
      pairs ? score<kHasPairDot>(count) : score<false>(count);
      if (a.soft_cap) cap(count);
      if (first + count > req.prefix || (a.window && max_position - first >= a.window)) {
        mask(first, count);
      }
      weigh(count);
      add_values(count);
    }
    store();
  }

 private:
  // As many accumulators as the registers hold.
  static constexpr Int kRows = kVectors == 1 ? kLanes : std::max<Int>(kLanes / 2, 4);

  // A chunk is a vector's worth of a row, as floats or as pairs of bf16.
  INLINE Floats key_chunk(Tensor row, Int chunk) const {
    if (pairs) return read<Floats>(row.data + chunk * sizeof(Floats));
    return row.load(chunk * kLanes, a.keys.size - chunk * kLanes);
  }

  // Lanes past the last query repeat it.
  void load_queries() {
    const Int group = a.group();
    Int row = first_query / group, member = first_query % group;
    for (Int v = 0; v < kVectors; ++v) {
      Tensor sources[kLanes];
      for (Int lane = 0; lane < kLanes; ++lane) {
        const Int position = req.position(a, req.prefix + row), h = head * group + member;
        rows[v][lane] = row, heads[v][lane] = h, positions[v][lane] = position;
        min_position = std::min(min_position, position);
        max_position = std::max(max_position, position);
        sources[lane] = a.query + ((req.start + row) * a.query_stride + h * a.query_head_stride);
        if (v * kLanes + lane + 1 < num_queries && ++member == group) member = 0, ++row;
      }
      for (Int c = 0; c < key_chunks; ++c) {
        Floats block[kLanes];
        for (Int lane = 0; lane < kLanes; ++lane) block[lane] = key_chunk(sources[lane], c);
        transpose(block);
        for (Int j = 0; j < kLanes; ++j) queries[(c * kLanes + j) * kVectors + v] = block[j];
      }
      shift[v] = splat(-1e30f);
      total[v] = Floats{};
    }
    std::fill(result, keys, Floats{});
  }

  void locate(Int first) {
    num_located = std::clamp<Int>(end - first, 0, kTile);
    Int page = req.index * a.block_table_stride + first / a.block_size, slot = first % a.block_size;
    for (Int i = 0; i < num_located; ++i) {
      const Int block = a.block_table[page];
      key_rows[i] = a.keys.at(block, slot, head).data;
      value_rows[i] = a.values.at(block, slot, head).data;
      if (++slot == a.block_size) slot = 0, ++page;
    }
  }

  // Fetches part `part` of `num_parts` of the next tile, between products.
  INLINE void prefetch(char* const* rows, const Cache& cache, Int part, Int num_parts) const {
    const Int bytes = cache.size * cache.data.item_size(), step = ceil_div(kTile, num_parts);
    for (Int i = part * step; i < std::min((part + 1) * step, num_located); ++i) {
      for (Int offset = 0; offset < bytes; offset += 64) __builtin_prefetch(rows[i] + offset);
    }
  }

  // to[chunk][i] is a chunk of row i. Whole chunks of the common types get loops of their own.
  static INLINE void stage(Floats* to, char* const* rows, Int count, Dtype dtype, Int size) {
    for (Int d = 0; d < size; d += kLanes, to += kTile) {
      const auto copy = [=](Dtype type, Int left) __attribute__((always_inline)) {
        for (Int i = 0; i < count; ++i) to[i] = Tensor{rows[i], type}.load(d, left);
      };
      const bool whole = size - d >= kLanes;
      whole && dtype == kFp32   ? copy(kFp32, kLanes)
      : whole && dtype == kBf16 ? copy(kBf16, kLanes)
                                : copy(dtype, size - d);
    }
  }

  // Scores are in units of log 2.
  template <bool kPairs>
  void score(Int count) {
    const float scale = a.scale * (a.k_scale ? a.k_scale.value(0) : 1) * kLog2E;
    for (Int first = 0; first < count; first += kRows) {
      prefetch(key_rows, a.keys, first / kRows, kTile / kRows);
      Floats dots[kRows][kVectors] = {};
      for (Int c = 0; c < key_chunks; ++c) {
        accumulate<kPairs, kLanes, 1>(dots, reinterpret_cast<float*>(keys + c * kTile + first),
                                      queries + c * kLanes * kVectors, kLanes);
      }
      UNROLL for (Int r = 0; r < kRows; ++r) {
        UNROLL for (Int v = 0; v < kVectors; ++v) scores[first + r][v] = dots[r][v] * scale;
      }
    }
  }

  void cap(Int count) {
    const float limit = a.soft_cap * kLog2E;
    for (Int i = 0; i < count; ++i) {
      for (Floats& s : scores[i]) s = (2.f * sigmoid(s * (2 / limit)) - 1.f) * limit;
    }
  }

  void mask(Int first, Int count) {
    Ints words[kVectors] = {};
    for (Int i = 0; i < count; ++i) {
      const int32_t row = first + i - req.prefix;
      if (a.ancestors && row >= 0 && (i == 0 || row % 32 == 0)) {
        for (Int q = 0; q < kVectors * kLanes; ++q) {
          const Int v = q / kLanes, lane = q % kLanes;
          words[v][lane] = req.ancestor_word(a, rows[v][lane], row / 32);
        }
      }
      const int32_t position = a.window ? req.position(a, first + i) : 0, window = a.window;
      for (Int v = 0; v < kVectors; ++v) {
        Ints hidden = {};
        if (a.ancestors && row >= 0) hidden = (words[v] >> row % 32 & 1) == 0;
        if (!a.ancestors && a.causal) hidden = rows[v] < row;
        const Ints distance = positions[v] - position;
        if (window) hidden |= (distance >= window) | (distance <= -window);
        scores[i][v] = hidden ? splat(-INFINITY) : scores[i][v];
      }
    }
  }

  // Turns scores into weights relative to 2^shift.
  void weigh(Int count) {
    for (Int v = 0; v < kVectors; ++v) {
      Floats top = shift[v];
      for (Int i = 0; i < count; ++i) top = max(top, scores[i][v]);
      top = nearest_integer(top);
      rescale[v] = power_of_two(shift[v] - top);
      Floats sum = total[v] * rescale[v];
      for (Int i = 0; i < count; ++i) sum += scores[i][v] = exp2_shifted(scores[i][v], top);
      shift[v] = top;
      total[v] = sum;
    }
  }

  void add_values(Int count) {
    const Int size = value_chunks * kLanes;
    for (Int d = 0; d < size; d += kRows) {
      prefetch(value_rows, a.values, d / kRows, size / kRows);
      Floats sums[kRows][kVectors];
      Floats* saved = result + d * kVectors;
      UNROLL for (Int r = 0; r < kRows; ++r) {
        UNROLL for (Int v = 0; v < kVectors; ++v) sums[r][v] = saved[r * kVectors + v] * rescale[v];
      }
      const float* column = reinterpret_cast<float*>(values + d / kLanes * kTile) + d % kLanes;
      accumulate<false, 1, kLanes>(sums, column, &scores[0][0], count);
      UNROLL for (Int r = 0; r < kRows; ++r) {
        UNROLL for (Int v = 0; v < kVectors; ++v) saved[r * kVectors + v] = sums[r][v];
      }
    }
  }

  void store() const {
    const float v_scale = a.v_scale ? a.v_scale.value(0) : 1;
    for (Int v = 0; v < kVectors; ++v) {
      const Int count = std::min(kLanes, num_queries - v * kLanes);
      Floats factors = {};
      Tensor outs[kLanes];
      for (Int lane = 0; lane < count; ++lane) {
        const Int token = req.start + rows[v][lane], h = heads[v][lane];
        double sum = total[v][lane], scale = shift[v][lane];
        if (a.sinks) sum += std::exp2(double(a.sinks.value(h)) * kLog2E - scale);
        if (a.lse) a.lse.set_value(h * a.lse_stride + token, scale * kLn2 + std::log(sum));
        factors[lane] = v_scale / sum;
        outs[lane] = a.out + (token * a.out_stride + h * a.out_head_stride);
      }
      for (Int d = 0, size = a.values.size; d < size; d += kLanes) {
        Floats block[kLanes];
        for (Int j = 0; j < kLanes; ++j) block[j] = result[(d + j) * kVectors + v] * factors;
        transpose(block);
        for (Int lane = 0; lane < count; ++lane) outs[lane].store(d, block[lane], size - d);
      }
    }
  }

  const Attention& a;
  const Request& req;
  const Int head, first_query, num_queries;
  const bool pairs;
  const Int key_chunks, value_chunks, end;
  Int min_position = INT32_MAX, max_position = 0, num_located = 0;
  Floats *queries, *result;  // [element][kVectors]
  Floats *keys, *values;     // [chunk][kTile]
  char *key_rows[kTile], *value_rows[kTile];
  Ints rows[kVectors], heads[kVectors], positions[kVectors];
  Floats scores[kTile][kVectors], shift[kVectors], total[kVectors], rescale[kVectors];
};
