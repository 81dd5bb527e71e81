// Laying out and walking draft trees. vllm_ddtree/tree documents the arguments.

#include <algorithm>
#include <cstdint>
#include <numeric>

constexpr int kNumOrigins = 3;  // `Origin` in vllm_ddtree/tree/structs.py

extern "C" void lay_out(const int64_t* tree_tokens, const int32_t* tree_parents, int64_t budget,
                        const int32_t* idx_mapping, int64_t num_reqs,
                        const int32_t* query_start_loc, const int32_t* cu_num_logits,
                        int32_t* input_ids, int64_t* positions, uint32_t* ancestors,
                        int32_t* parent_rows) {
  const int64_t num_words = budget / 32 + 1;
  for (int64_t req = 0; req < num_reqs; ++req) {
    const int64_t slot = idx_mapping[req], root_row = query_start_loc[req];
    if (slot < 0) continue;
    const bool is_tree = cu_num_logits[req + 1] - cu_num_logits[req] > 1;
    const int64_t num_rows = std::min(query_start_loc[req + 1] - root_row, budget + 1);
    for (int64_t node = 0; node < num_rows; ++node) {
      const int64_t row = root_row + node, column = slot * budget + node - 1;
      uint32_t* words = ancestors + row * num_words;
      if (node == 0) {
        parent_rows[row] = -1;
        std::fill_n(words, num_words, 0);
      } else {
        const int64_t parent_row = is_tree ? root_row + tree_parents[column] : row - 1;
        parent_rows[row] = parent_row;
        std::copy_n(ancestors + parent_row * num_words, num_words, words);
        if (is_tree) {
          input_ids[row] = std::max<int64_t>(tree_tokens[column], 0);
          positions[row] = positions[parent_row] + 1;
        }
      }
      words[node / 32] |= 1u << node % 32;
    }
  }
}

// With `limits`, `picks` has a row for each request and a column for each depth.
extern "C" void walk(const int64_t* tree_tokens, const int32_t* tree_parents,
                     const int8_t* tree_origins, int64_t budget, const int32_t* idx_mapping,
                     int64_t num_reqs, const int64_t* picks, int64_t picks_width,
                     const int32_t* limits, const int32_t* query_start_loc,
                     const int32_t* cu_num_logits, int64_t num_tokens, int64_t* tokens,
                     int32_t* num_sampled, int32_t* source_rows, int32_t* num_by_origin) {
  std::fill_n(tokens, num_reqs * (budget + 1), -1);
  std::fill_n(num_sampled, num_reqs, 0);
  std::iota(source_rows, source_rows + num_tokens, 0);
  std::fill_n(num_by_origin, num_reqs * kNumOrigins, 0);
  for (int64_t req = 0; req < num_reqs; ++req) {
    const int64_t slot = idx_mapping[req], root_row = query_start_loc[req];
    const int64_t num_logits = cu_num_logits[req + 1] - cu_num_logits[req];
    const int64_t limit = limits ? std::min<int64_t>(limits[req], picks_width) : num_logits;
    if (slot < 0 || num_logits <= 0) continue;
    const int64_t first = slot * budget, num_nodes = std::min(num_logits - 1, budget);
    for (int64_t depth = 0, node = 0; depth < limit; ++depth) {
      const int64_t pick = picks[limits ? req * picks_width + depth : cu_num_logits[req] + node];
      tokens[req * (budget + 1) + depth] = pick;
      num_sampled[req] = depth + 1;
      if (pick < 0 || depth + 1 == limit) break;
      int64_t column = node;  // children come after their parent
      while (column < num_nodes &&
             (tree_parents[first + column] != node || tree_tokens[first + column] != pick)) {
        ++column;
      }
      if (column == num_nodes) break;
      node = column + 1;
      source_rows[root_row + depth + 1] = root_row + node;
      ++num_by_origin[req * kNumOrigins + tree_origins[first + column]];
    }
  }
}
