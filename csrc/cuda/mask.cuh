// Which keys of a tile a query row sees. Keys are numbered from the request's first query row
// here, so those of the prefix are negative.
#pragma once

#include "schedule.cuh"

namespace ddtree {

// The bits below `count`, which may be any int.
__device__ __forceinline__ uint32_t low_bits(int count) {
  return count >= 32 ? ~0u : (1u << max(count, 0)) - 1;
}

// Word `index` of a row's ancestors, continued to both sides: the prefix is everyone's ancestor.
__device__ __forceinline__ uint32_t ancestor_word(const uint32_t* words, int num_words, int index) {
  return index < 0 ? ~0u : index < num_words ? words[index] : 0u;
}

// The first key in a node's sliding window. Its ancestors, in order, have depths 0, 1, ...
__device__ __forceinline__ int window_start(const uint32_t* words, int num_words, int window) {
  int too_far = -window;
#pragma unroll 1
  for (int index = 0; index < num_words; ++index) too_far += __popc(words[index]);
  if (too_far <= 0) return too_far;
#pragma unroll 1
  for (int index = 0;; ++index) {
    for (uint32_t word = words[index]; word; word &= word - 1) {
      if (too_far-- == 0) return 32 * index + __ffs(word) - 1;
    }
  }
}

// Only tiles that reach the query rows, or a window's far edge, hide anything.
__device__ __forceinline__ bool needs_mask(const Arguments& args, const Work& work, int tile_key) {
  const int first = tile_key - work.prefix_len;
  return first + kTileKeys > 0 || (args.window && first < work.num_queries - args.window);
}

// Bit j says that query row `token` sees key `tile_key` + j.
__device__ __forceinline__ uint32_t visible_keys(const Arguments& args, const Work& work, int token,
                                                 int tile_key) {
  const int first = tile_key - work.prefix_len;
  int start = args.window ? token - args.window + 1 : first, end = token + 1;
  uint32_t visible = ~0u;
  if (args.ancestors) {
    const uint32_t* words = args.ancestors + (work.query_start + token) * args.ancestors_stride;
    const int num_words = min(token / 32 + 1, args.num_words);
    visible = __funnelshift_r(ancestor_word(words, num_words, first >> 5),
                              ancestor_word(words, num_words, (first >> 5) + 1), first & 31);
    if (args.window) start = window_start(words, num_words, args.window);
  } else if (!args.causal) {
    end = args.window ? min(token + args.window, work.num_queries) : work.num_queries;
  }
  return visible & low_bits(end - first) & ~low_bits(start - first);
}

}  // namespace ddtree
