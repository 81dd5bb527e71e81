// Paged attention, causal or tree-masked, for GQA and MLA.
#include "attention_pass.h"

namespace {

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
