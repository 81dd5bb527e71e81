// Paged attention, causal or tree-masked, for GQA and MLA.
//
// A vector's lanes hold the (row, head) queries that share a KV head, so keys and values are only
// ever broadcast and the softmax needs no sum across lanes. A lane adds its keys one by one, and
// rescales only by powers of two. So its bits do not depend on the batch, the thread count, or
// the masked keys between its own: a tree node gets exactly what plain decoding would give it.
#include "simd.h"

namespace {

constexpr Int kTile = 32;       // keys staged at once
constexpr Int kMaxVectors = 3;  // query vectors that share one pass over the keys

struct Cache {
  Tensor data;
  Int block_stride, slot_stride, head_stride, size;

  Tensor at(Int block, Int slot, Int head) const {
    return data + (block * block_stride + slot * slot_stride + head * head_stride);
  }
};

struct Attention {
  Cache keys, values;
  Int block_size, num_kv_heads;
  double scale, soft_cap;
  Int window;
  Tensor sinks, k_scale, v_scale;
  Tensor block_table;
  Int block_table_stride;
  Tensor query_start_loc, seq_lens;
  Int num_reqs;
  Tensor ancestors;
  Int ancestors_stride, causal;
  Tensor query;
  Int query_stride, query_head_stride;
  Tensor out;
  Int out_stride, out_head_stride, num_heads;
  Tensor lse;
  Int lse_stride, suffix_only;

  Int group() const { return num_heads / num_kv_heads; }
};

struct Request {
  Int index, start, num_rows, prefix;

  Request(const Attention& a, Int req) : index(req), start(a.query_start_loc[req]) {
    num_rows = a.query_start_loc[req + 1] - start;
    prefix = a.seq_lens[req] - num_rows;
    if (prefix < 0) num_rows = 0;
  }
  Int num_vectors(const Attention& a) const { return ceil_div(num_rows * a.group(), kLanes); }

  Word ancestor_word(const Attention& a, Int row, Int word) const {
    return a.ancestors[(start + row) * a.ancestors_stride + word];
  }
  Int position(const Attention& a, Int key) const {
    if (key < prefix || !a.ancestors) return key;
    Int count = 0;
    for (Int word = 0; word <= (key - prefix) / 32; ++word) {
      count += __builtin_popcount(ancestor_word(a, key - prefix, word));
    }
    return prefix + count - 1;
  }
  // One past the last key that a query vector can see.
  Int end(const Attention& a, Int vector) const {
    if (!a.causal && !a.ancestors) return prefix + num_rows;
    return prefix + std::min(num_rows, ceil_div((vector + 1) * kLanes, a.group()));
  }
};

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
      stage(count);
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

  void load_queries() {
    std::fill(queries, keys, Floats{});
    for (Int v = 0; v < kVectors; ++v) {
      shift[v] = splat(-1e30f);
      total[v] = Floats{};
      rows[v] = positions[v] = Ints{};
    }
    for (Int i = 0; i < num_queries; ++i) {
      const Int row = (first_query + i) / a.group(), position = req.position(a, req.prefix + row);
      rows[i / kLanes][i % kLanes] = row;
      positions[i / kLanes][i % kLanes] = position;
      min_position = std::min(min_position, position);
      max_position = std::max(max_position, position);
      const Tensor query =
          a.query + ((req.start + row) * a.query_stride + query_head(i) * a.query_head_stride);
      float* column = reinterpret_cast<float*>(queries) + i;
      for (Int c = 0; c < key_chunks; ++c) {
        const Floats chunk = key_chunk(query, c);
        for (Int j = 0; j < kLanes; ++j) column[(c * kLanes + j) * kVectors * kLanes] = chunk[j];
      }
    }
  }

  Int query_head(Int i) const { return head * a.group() + (first_query + i) % a.group(); }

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

  void stage(Int count) {
    const Dtype dtype = a.keys.data.dtype;
    for (Int c = 0; c < key_chunks; ++c) {
      for (Int i = 0; i < count; ++i) keys[c * kTile + i] = key_chunk({key_rows[i], dtype}, c);
    }
    for (Int c = 0; c < value_chunks; ++c) {
      const Int left = a.values.size - c * kLanes;
      for (Int i = 0; i < count; ++i) {
        values[c * kTile + i] = Tensor{value_rows[i], dtype}.load(c * kLanes, left);
      }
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
        for (Int q = 0; q < num_queries; ++q) {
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
    for (Int i = 0; i < num_queries; ++i) {
      const Int v = i / kLanes, lane = i % kLanes, token = req.start + rows[v][lane];
      const Int h = query_head(i);
      double sum = total[v][lane];
      if (a.sinks) sum += std::exp2(double(a.sinks.value(h)) * kLog2E - shift[v][lane]);
      if (a.lse) a.lse.set_value(h * a.lse_stride + token, shift[v][lane] * kLn2 + std::log(sum));
      const float factor = v_scale / sum, *column = reinterpret_cast<float*>(result) + i;
      const Tensor out = a.out + (token * a.out_stride + h * a.out_head_stride);
      for (Int d = 0; d < a.values.size; d += kLanes) {
        Floats chunk;
        for (Int j = 0; j < kLanes; ++j) chunk[j] = column[(d + j) * kVectors * kLanes];
        out.store(d, chunk * factor, a.values.size - d);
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
  Ints rows[kVectors], positions[kVectors];
  Floats scores[kTile][kVectors], shift[kVectors], total[kVectors], rescale[kVectors];
};

void attend(const Attention& a, const Request& req, Int head, Int first, Int last) {
  while (first < last) {
    const Int count = ceil_div(last - first, ceil_div(last - first, kMaxVectors));
    if (count == 1) Pass<1>(a, req, head, first).run();
    if (count == 2) Pass<2>(a, req, head, first).run();
    if (count == 3) Pass<3>(a, req, head, first).run();
    first += count;
  }
}

Int cost(const Attention& a, const Request& req, Int vector) {
  const Int keys = req.end(a, vector) - (a.suffix_only ? req.prefix : 0);
  return kTile + (a.window ? std::min(keys, a.window + req.num_rows) : keys);
}

}  // namespace

extern "C" void paged_attention(const Attention& a) {
  Int total = 0;
  for (Int r = 0; r < a.num_reqs; ++r) {
    const Request req(a, r);
    for (Int v = 0, n = req.num_vectors(a); v < n; ++v) total += a.num_kv_heads * cost(a, req, v);
  }
#pragma omp parallel
  {
    // A thread takes the query vectors whose midpoints lie in its share of the cost.
    const Share share(total);
    Int done = 0;
    for (Int r = 0; r < a.num_reqs && done < share.last; ++r) {
      const Request req(a, r);
      for (Int head = 0; head < a.num_kv_heads; ++head) {
        Int first = 0, last = 0;
        for (Int v = 0, n = req.num_vectors(a); v < n; ++v) {
          const Int work = cost(a, req, v);
          first += done + work / 2 < share.first;
          last += done + work / 2 < share.last;
          done += work;
        }
        attend(a, req, head, first, last);
      }
    }
  }
}

struct Entries {
  Tensor data;
  Int stride, head_stride;
};

struct CacheWrite {
  Cache caches[2];
  Int block_size, num_heads;
  Entries entries[2];  // of the caches' dtype
  Tensor slot_mapping;
  Int num_tokens;
};

extern "C" void write_kv(const CacheWrite& a) {
  for (Int token = 0; token < a.num_tokens; ++token) {
    const Int slot = a.slot_mapping[token];
    if (slot < 0) continue;
    for (Int head = 0; head < a.num_heads; ++head) {
      for (Int i : {0, 1}) {
        const Entries& from = a.entries[i];
        std::memcpy(a.caches[i].at(slot / a.block_size, slot % a.block_size, head).data,
                    (from.data + (token * from.stride + head * from.head_stride)).data,
                    a.caches[i].size * from.data.item_size());
      }
    }
  }
}
