// Building, laying out and walking draft trees. vllm_ddtree/tree documents the arguments.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <numeric>
#include <queue>
#include <tuple>
#include <vector>

namespace {

enum Origin : int8_t { kSpine, kSide, kLookup, kNumOrigins };

struct Edge {
  float score;
  int64_t token;
  bool is_first;   // the drafter's first choice
  bool is_copied;  // the lookup's token
};

// A node's possible children, best first.
using Edges = std::vector<Edge>;

void list_candidates(const float* scores, const int64_t* tokens, float log_total, int64_t count,
                     Edges& edges) {
  for (int64_t j = 0; j < count && tokens[j] >= 0; ++j) {
    const float score = scores[j] - log_total;
    if (!(score > -INFINITY)) break;
    edges.push_back({std::min(score, 0.f), tokens[j], j == 0, false});
  }
}

void mix_in(int64_t token, float weight, Edges& edges) {
  Edge copied{-INFINITY, token, false, true};
  const auto match = std::find_if(edges.begin(), edges.end(),
                                  [&](const Edge& edge) { return edge.token == token; });
  if (match != edges.end()) {
    copied.score = match->score;
    copied.is_first = match->is_first;
    edges.erase(match);
  }
  copied.score = std::min(std::log(weight + (1 - weight) * std::exp(copied.score)), 0.f);
  const float rest = std::log(1 - weight);
  for (Edge& edge : edges) edge.score += rest;
  edges.insert(std::find_if(edges.begin(), edges.end(),
                            [&](const Edge& edge) { return edge.score <= copied.score; }),
               copied);
}

struct Node {
  float score;
  int depth;
  bool on_spine, on_lookup;
};

// The best child that a node has not yet added to the tree.
struct Offer {
  float score;
  int parent_depth, parent;
  size_t rank;

  bool operator<(const Offer& other) const {  // worst first
    return std::tie(score, other.parent_depth, other.parent) <
           std::tie(other.score, parent_depth, parent);
  }
};

// `plain[d]` serves a node of depth d off the lookup path, and `mixed[d]` one on it.
void grow(const std::vector<Edges>& plain, const std::vector<Edges>& mixed, int64_t budget,
          int64_t* tokens, int32_t* parents, int8_t* origins) {
  std::vector<Node> nodes{{0, 0, true, true}};
  nodes.reserve(budget + 1);
  std::priority_queue<Offer> frontier;
  auto edges_of = [&](const Node& node) -> const Edges& {
    return (node.on_lookup ? mixed : plain)[node.depth];
  };
  auto offer = [&](int parent, size_t rank) {
    const Node& node = nodes[parent];
    if (rank >= edges_of(node).size()) return;
    const float score = node.score + edges_of(node)[rank].score;
    if (score > -INFINITY) frontier.push({score, node.depth, parent, rank});
  };

  offer(0, 0);
  int column = 0;
  for (; column < budget && !frontier.empty(); ++column) {
    const Offer best = frontier.top();
    frontier.pop();
    const Node parent = nodes[best.parent];
    const Edge& edge = edges_of(parent)[best.rank];
    const Node node{best.score, parent.depth + 1, parent.on_spine && edge.is_first, edge.is_copied};
    nodes.push_back(node);
    tokens[column] = edge.token;
    parents[column] = best.parent;
    origins[column] = node.on_spine ? kSpine : node.on_lookup ? kLookup : kSide;
    offer(best.parent, best.rank + 1);
    offer(column + 1, 0);
  }
  std::fill(tokens + column, tokens + budget, -1);
  std::fill(parents + column, parents + budget, 0);
  std::fill(origins + column, origins + budget, 0);
}

}  // namespace

extern "C" void build_tree(int64_t* tree_tokens, int32_t* tree_parents, int8_t* tree_origins,
                           int64_t budget, const int32_t* idx_mapping, int64_t num_reqs,
                           const float* scores, const int64_t* tokens, const float* log_total,
                           int64_t num_depths, int64_t k, const bool* spine_only,
                           const int64_t* lookup_tokens, const float* lookup_weights,
                           int64_t lookup_len, int64_t max_depth) {
  const int64_t depth = std::min(max_depth, std::max(num_depths, lookup_len));
  std::vector<Edges> plain(depth + 1), mixed(depth + 1);  // the deepest nodes have no children
  for (int64_t req = 0; req < num_reqs; ++req) {
    const int64_t slot = idx_mapping[req];
    if (slot < 0) continue;
    for (int64_t d = 0; d < depth; ++d) {
      plain[d].clear();
      if (d < num_depths) {
        const int64_t row = req * num_depths + d;
        list_candidates(scores + row * k, tokens + row * k, log_total[row],
                        spine_only[slot] ? 1 : k, plain[d]);
      }
      mixed[d] = plain[d];
      const int64_t at = req * lookup_len + d;
      if (d < lookup_len && !spine_only[slot] && lookup_tokens[at] >= 0) {
        mix_in(lookup_tokens[at], lookup_weights[at], mixed[d]);
      }
    }
    const int64_t first = slot * budget;
    grow(plain, mixed, budget, tree_tokens + first, tree_parents + first, tree_origins + first);
  }
}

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
