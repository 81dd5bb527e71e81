// Edges from candidates, and trees from edges. vllm_ddtree/tree documents the arguments.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <queue>
#include <tuple>
#include <utility>
#include <vector>

namespace {

// As in vllm_ddtree/tree/structs.py.
enum Origin : int8_t { kSpine, kSide };

struct Entry {
  int32_t token = -1;  // an end mark, unless set
  float score = -INFINITY;
  int32_t link = -1;
};

// One request's.
struct Edges {
  int32_t* tokens;
  float* scores;
  int32_t* links;

  Edges from(int64_t entry) const {
    return {tokens + entry, scores + entry, links + entry};
  }
  Entry get(int64_t entry) const {
    return entry < 0 ? Entry{} : Entry{tokens[entry], scores[entry], links[entry]};
  }
  void set(int64_t entry, const Entry& value) const {
    tokens[entry] = value.token, scores[entry] = value.score, links[entry] = value.link;
  }
};

struct Node {
  float score;
  int depth;
  bool on_spine;  // for its next child
};

// The best child that a node has not yet added to the tree.
struct Offer {
  float score;
  int parent_depth, parent;
  int64_t entry;

  bool operator<(const Offer& other) const {  // worst first
    return std::tie(score, other.parent_depth, other.parent) <
           std::tie(other.score, parent_depth, parent);
  }
};

}  // namespace

// With `parents` null, a depth has one list, which is everyone's.
extern "C" void link_lists(int32_t* out_tokens, float* out_scores, int32_t* out_links,
                           int64_t size, const float* scores, const int64_t* tokens,
                           const float* log_total, const int64_t* parents, int64_t width,
                           int64_t num_reqs, int64_t depth, int64_t k) {
  const Edges out{out_tokens, out_scores, out_links};
  for (int64_t row = 0; row < num_reqs * depth * width; ++row) {
    const int64_t level = row / width, next_lists = (level % depth + 1) * width * (k + 1);
    for (int64_t rank = 0; rank <= k; ++rank) {
      Entry entry;
      if (rank < k && tokens[row * k + rank] >= 0) {
        const float score = scores[row * k + rank] - log_total[row];
        if (score > -INFINITY) {
          entry.token = tokens[row * k + rank];
          entry.score = std::min(score, 0.f);
        }
      }
      int64_t below = 0;
      if (parents) {
        const int64_t* first = parents + level * width;
        below = entry.token < 0 ? width : std::find(first, first + width, entry.token) - first;
      }
      if (below < width && next_lists < size) entry.link = next_lists + below * (k + 1);
      out.set(row * (k + 1) + rank, entry);
    }
  }
}

extern "C" void grow_tree(int32_t* tokens, float* scores, int32_t* links, int64_t size,
                          int64_t* tree_tokens, int32_t* tree_parents, int8_t* tree_origins,
                          float* tree_scores, int64_t budget, const int32_t* idx_mapping,
                          int64_t num_reqs, const bool* spine_only, int64_t max_depth) {
  std::vector<Node> nodes;
  for (int64_t req = 0; req < num_reqs; ++req) {
    const int64_t slot = idx_mapping[req];
    if (slot < 0) continue;
    const Edges edges = Edges{tokens, scores, links}.from(req * size);
    nodes.assign(1, {0, 0, true});
    std::priority_queue<Offer> frontier;
    const auto offer = [&](int parent, int64_t entry) {
      const float score = nodes[parent].score + edges.get(entry).score;
      if (score > -INFINITY) frontier.push({score, nodes[parent].depth, parent, entry});
    };

    offer(0, 0);
    int64_t column = slot * budget;
    const int64_t end = column + budget;
    for (; column < end && !frontier.empty(); ++column) {
      const Offer best = frontier.top();
      frontier.pop();
      const Entry entry = edges.get(best.entry);
      const Node node{best.score, best.parent_depth + 1,
                      std::exchange(nodes[best.parent].on_spine, false)};
      nodes.push_back(node);
      tree_tokens[column] = entry.token;
      tree_parents[column] = best.parent;
      tree_origins[column] = node.on_spine ? kSpine : kSide;
      tree_scores[column] = node.score;
      if (!spine_only[slot]) offer(best.parent, best.entry + 1);
      if (node.depth < max_depth) offer(nodes.size() - 1, entry.link);
    }
    std::fill(tree_tokens + column, tree_tokens + end, -1);
    std::fill(tree_parents + column, tree_parents + end, 0);
    std::fill(tree_origins + column, tree_origins + end, 0);
    std::fill(tree_scores + column, tree_scores + end, -INFINITY);
  }
}
