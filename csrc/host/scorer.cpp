// Trees whose edges are scored from the drafter, the context and recycled predictions.
// vllm_ddtree/tree/scorer documents the arguments, and its reference.py the features.

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <queue>
#include <tuple>
#include <vector>

#include "gumbel.h"

namespace {

// As in vllm_ddtree/tree/scorer/layout.py.
constexpr int kWindow = 16, kOrders = 4, kWays = 6, kSources = kOrders * kWays;
constexpr int kSparsest = 4, kDrafted = 15;
constexpr int kRecycledWays = 16, kSiblingWays = 8, kRecycledSize = 8192;
constexpr int kOwn = 22, kShared = 14, kHidden = 32;
constexpr int kLevels = 15, kField = (1 << 20) - 1;
constexpr float kLeast = -8, kFaintest = 0.01f, kKeep = 0.9f;
enum Cursor { kIndexed, kDistance, kLastRoot, kLastChoice, kCursors };
enum Trust { kHits, kExpected, kTrials, kLastChance, kTrusts };
// As in vllm_ddtree/tree/structs.py.
enum Origin : int8_t { kSpine, kSide, kLookup };

// A tensor, as `native.pack` lays it out.
template <class T>
struct Array {
  T* data;
  Int dtype;
};

struct Requests {
  Array<const int32_t> texts;
  Int text_stride;
  Array<const int32_t> lengths, prompt_lengths;
  Array<const float> temperatures;
  Array<const int64_t> seeds;
  Int use_fp64, vocab_size;
  Array<int32_t> index;
  Int index_size;
  Array<int64_t> recycled;
  Array<int32_t> cursors;
  Array<float> trust;
  Array<const int32_t> slots;
  Int count;
};

struct Lists {  // null without a drafter
  Array<const int32_t> tokens;
  Array<const float> scores;
  Array<const int32_t> links;
  Int size, is_conditional;
};

struct Trees {
  Array<int64_t> tokens;
  Array<int32_t> parents;
  Array<int8_t> origins;
  Array<float> scores;
  Int budget;
};

uint32_t scramble(int32_t token, int back) {
  uint32_t bits = (uint32_t(token) + 1 + back * 0x632BE5ABu) * 0x9E3779B1u;
  return (bits ^ bits >> 15) * 0x85EBCA6Bu;
}

// log(1 + count), for a count of sources or tokens.
const auto kLogs = [] {
  std::array<float, kSources + 1> logs;
  for (size_t count = 0; count < logs.size(); ++count) logs[count] = std::log(1.f + count);
  return logs;
}();

struct Node {
  std::array<int32_t, kWindow> window;  // its token, and those before it; -1 before the text
  int depth = 0, list = -1, distance = 0;
  bool on_spine = true;
  float score = 0;
};

struct Candidate {
  int32_t token = -1, link = -1;  // the token -1 stands for all others
  bool is_drafted = false, is_first = false, is_cursor = false, is_copied = false;
  float log_chance = 0;
  int votes[3] = {}, run = 0, likeness = 0, weight = 0, latest = 0;
  int recycled = 0, level_sum = 0, level = 0, close_level = 0, freshest = 0;
  int sibling_level = 0, freshest_sibling = 0;
  float score = 0;
};

// A node's possible children, and what they share.
struct Children {
  std::vector<Candidate> all;
  int distance = 0;
  std::array<float, kShared> shared;
  int total_weight = 0, total_level = 0;
  float unlisted = 0;

  Candidate& find(int32_t token, int32_t link) {
    for (Candidate& known : all) {
      if (known.token == token) return known;
    }
    Candidate& added = all.emplace_back();
    added.token = token, added.link = link, added.log_chance = unlisted;
    return added;
  }
};

class Request {
 public:
  Request(const Requests& all, const Lists& lists, Int req)
      : all_(all), lists_(lists), first_entry_(req * lists.size), slot(all.slots.data[req]) {
    if (slot < 0) return;
    text_ = all.texts.data + slot * all.text_stride;
    root = all.lengths.data[slot] - 1;
    cursors = all.cursors.data + slot * kCursors, trust_ = all.trust.data + slot * kTrusts;
  }

  bool is_decoding() const { return slot >= 0 && root >= all_.prompt_lengths.data[slot]; }
  int32_t token_at(int position) const { return position < 0 ? -1 : text_[position]; }

  void remember() {
    for (int next = cursors[kIndexed] + 1; next <= root; ++next) {
      uint32_t key = 0;
      for (int order = 0, back = 0; order < kOrders; ++order) {
        const int stride = order == kOrders - 1 ? kSparsest : 1;
        if (next % stride) continue;
        for (; back < 1 << order; ++back) key += scramble(token_at(next - 1 - back), back);
        source(order, key, next / stride % kWays) = next;
      }
    }
    cursors[kIndexed] = root;
    if (!lists_.tokens.data) return;
    if (const int last = cursors[kLastRoot]; 0 < last && last < root) {
      trust_[kHits] = kKeep * trust_[kHits] + (text_[last + 1] == cursors[kLastChoice]);
      trust_[kExpected] = kKeep * trust_[kExpected] + trust_[kLastChance];
      trust_[kTrials] = kKeep * trust_[kTrials] + 1;
    }
    cursors[kLastRoot] = root, cursors[kLastChoice] = lists_.tokens.data[first_entry_];
    trust_[kLastChance] = std::exp(lists_.scores.data[first_entry_]);
  }

  void recycle(int32_t before, int32_t token, int64_t next, float chance) {
    if (!(chance >= kFaintest) || next < 0 || next > kField) return;
    const int64_t level = std::sqrt(chance) * kLevels + 0.5f, close = scramble(before, 1) >> 25;
    const int64_t entry = int64_t{std::min(root, kField)} << 43 | level << 39 | close << 20 | next;
    const auto keep = [&](uint32_t key, int way) {
      int64_t& held = recycled(key, way);
      held = std::max(held, entry | int64_t{key >> 7 & 0xFFF} << 27);
    };
    keep(scramble(token, 0), (scramble(before, 1) + scramble(next, 2)) >> 28);
    keep(scramble(before, 1), scramble(next, 2) >> 29);
  }

  Node root_node() const {
    Node node;
    for (int back = 0; back < kWindow; ++back) node.window[back] = token_at(root - back);
    node.list = lists_.tokens.data ? 0 : -1, node.distance = cursors[kDistance];
    return node;
  }

  static Node child_of(const Node& parent, const Children& children, const Candidate& edge) {
    Node node{{edge.token}, parent.depth + 1, edge.link, children.distance,
              parent.on_spine && edge.is_first, parent.score + edge.score};
    std::copy(parent.window.begin(), parent.window.end() - 1, node.window.begin() + 1);
    return node;
  }

  // The last candidate stands for all other tokens.
  void gather(const Node& node, Children& out) const {
    out.all.clear();
    out.total_weight = out.total_level = 0;
    int32_t other_link = -1;
    float rest = 1, top = 0, last = 0;
    for (Int entry = first_entry_ + node.list; node.list >= 0; ++entry) {
      const int32_t token = lists_.tokens.data[entry];
      if (token < 0 || out.all.size() == kDrafted) {
        if (!lists_.is_conditional) other_link = lists_.links.data[entry];
        break;
      }
      Candidate& drafted = out.all.emplace_back();
      drafted.token = token, drafted.link = lists_.links.data[entry];
      drafted.is_drafted = true, drafted.is_first = out.all.size() == 1;
      drafted.log_chance = last = lists_.scores.data[entry];
      rest -= std::exp(last), top = std::max(top, std::exp(last));
    }
    const bool has_list = !out.all.empty();
    const float log_rest = std::log(std::max(rest, 1e-4f));
    out.unlisted = std::min(last, log_rest);

    int sources[kSources], num_sources = 0, best_run = 0, best_likeness = 0, best = 0;
    uint32_t key = 0;
    for (int lane = 0, back = 0; lane < kSources; ++lane) {
      const int order = lane / kWays, here = root + node.depth + 1;
      for (; back < 1 << order; ++back) key += scramble(node.window[back], back);
      // The first lane follows the source that was most alike so far, through any mismatch.
      const int next = lane ? source(order, key, lane % kWays) : here - node.distance;
      if (next < 1 || next > root || std::count(sources, sources + num_sources, next)) continue;
      if (lane && text_[next - 1] != node.window[0]) continue;  // another key's
      int run = 0, likeness = 0;
      for (int i = 0; i < kWindow; ++i) {
        const bool matches = node.window[i] >= 0 && token_at(next - 1 - i) == node.window[i];
        run += matches && run == i, likeness += matches * (kWindow - i);
      }
      const int32_t token = text_[next];
      if (!(lane ? run : likeness) || token < 0 || token >= all_.vocab_size) continue;
      sources[num_sources++] = next;
      Candidate& voted = out.find(token, other_link);
      const int weight = (run * run + 1) * (8 + likeness);
      voted.is_copied = true, voted.is_cursor |= lane == 0;
      voted.votes[0] += 1, voted.votes[1] += run >= 2, voted.votes[2] += run >= 4;
      voted.run = std::max(voted.run, run), voted.likeness = std::max(voted.likeness, likeness);
      voted.weight += weight, voted.latest = std::max(voted.latest, next);
      out.total_weight += weight, best_run = std::max(best_run, run);
      if (std::tie(likeness, next) > std::tie(best_likeness, best)) {
        best_likeness = likeness, best = next;
      }
    }
    out.distance = best ? root + node.depth + 1 - best : 0;

    key = scramble(node.window[0], 0);
    int num_recycled = 0, best_close = 0;
    for (int way = 0; way < kRecycledWays; ++way) {
      const int64_t entry = own_entry(key, way);
      if (!entry) continue;
      const int level = entry >> 39 & 15;
      const int close = (entry >> 20 & 127) == scramble(node.window[1], 1) >> 25 ? level : 0;
      Candidate& voted = out.find(entry & kField, other_link);
      voted.is_copied = true, voted.recycled += 1, voted.level_sum += level;
      voted.level = std::max(voted.level, level);
      voted.close_level = std::max(voted.close_level, close);
      voted.freshest = std::max<int>(voted.freshest, entry >> 43);
      out.total_level += level, ++num_recycled, best_close = std::max(best_close, close);
    }
    for (int way = 0; way < kSiblingWays; ++way) {
      const int64_t entry = own_entry(scramble(node.window[1], 1), way);
      if (!entry) continue;
      Candidate& voted = out.find(entry & kField, other_link);
      voted.is_copied = true;
      voted.sibling_level = std::max<int>(voted.sibling_level, entry >> 39 & 15);
      voted.freshest_sibling = std::max<int>(voted.freshest_sibling, entry >> 43);
    }
    out.all.emplace_back().log_chance = log_rest;

    const float is_blind = has_list && !lists_.is_conditional;
    out.shared = {float(has_list),
                  top,
                  is_blind,
                  is_blind * !node.on_spine,
                  has_list * std::log((trust_[kHits] + 0.5f) / (trust_[kExpected] + 0.5f)),
                  has_list * (trust_[kHits] + 0.5f) / (trust_[kTrials] + 1),
                  1.f / (node.depth + 1),
                  heat(),
                  kLogs[best_run],
                  best_likeness / 136.f,
                  kLogs[num_sources],
                  kLogs[num_recycled],
                  float(best_close) / kLevels,
                  std::log(1.f + std::min(root, 1023)) - 5};
  }

  std::array<float, kOwn> describe(const Node& node, const Children& children,
                                   const Candidate& one) const {
    const float log_chance = std::max(one.log_chance, kLeast);
    float noise = 0;
    if (heat() > 0 && one.token >= 0) {
      noise = Gumbel(all_.seeds.data[slot], root + node.depth, all_.use_fp64).score(0, one.token);
    }
    const auto nearness = [&](int position, float scale) {
      return position ? 1 / (1 + (root - position) / scale) : 0;
    };
    return {log_chance / 4,
            one.is_drafted ? std::exp(one.log_chance) : 0,
            float(one.is_drafted),
            float(one.is_first),
            float(one.token < 0),
            kLogs[one.votes[0]],
            kLogs[one.votes[1]],
            kLogs[one.votes[2]],
            kLogs[one.run],
            one.likeness / 136.f,
            one.weight / (children.total_weight + 16.f),
            nearness(one.latest, 32),
            float(one.is_cursor),
            kLogs[one.recycled],
            one.level_sum / (children.total_level + 8.f),
            float(one.level) / kLevels,
            float(one.close_level) / kLevels,
            nearness(one.freshest, 32),
            float(one.sibling_level) / kLevels,
            nearness(one.freshest_sibling, 4),
            heat() * noise,
            float(one.is_copied)};
  }

  // `weights` has a row for each feature, then the biases, then the output's.
  void score(const Node& node, const float* weights, Children& children) const {
    gather(node, children);
    std::array<float, kHidden> common, hidden;
    std::copy_n(weights + (kOwn + kShared) * kHidden, kHidden, common.begin());
    accumulate(children.shared, weights + kOwn * kHidden, common);
    const float* out = weights + (kOwn + kShared + 1) * kHidden;
    float top = -INFINITY, total = 0;
    for (Candidate& one : children.all) {
      accumulate(describe(node, children, one), weights, hidden = common);
      float logit = std::max(one.log_chance, kLeast);
#pragma omp simd reduction(+ : logit)
      for (int unit = 0; unit < kHidden; ++unit) logit += std::max(hidden[unit], 0.f) * out[unit];
      top = std::max(top, one.score = logit);
    }
    for (const Candidate& one : children.all) total += std::exp(one.score - top);
    children.all.pop_back();
    const float log_total = std::log(total);
    for (Candidate& one : children.all) one.score = one.score - top - log_total;
  }

 private:
  template <size_t N>
  static void accumulate(const std::array<float, N>& features, const float* weights,
                         std::array<float, kHidden>& hidden) {
    Floats sums[kHidden / kLanes];
    std::memcpy(sums, hidden.data(), sizeof sums);
    for (const float feature : features) {
      for (Floats& sum : sums) sum += feature * read<Floats>(weights), weights += kLanes;
    }
    std::memcpy(hidden.data(), sums, sizeof sums);
  }

  float heat() const { return std::min(all_.temperatures.data[slot], 1.2f); }

  int32_t& source(int order, uint32_t key, int way) const {
    const Int size = all_.index_size;
    return all_.index.data[(slot * kOrders + order) * size + (((key >> 16) + way) & (size - 1))];
  }

  int64_t& recycled(uint32_t key, int way) const {
    return all_.recycled.data[slot * kRecycledSize + ((key >> 19) + way) % kRecycledSize];
  }

  int64_t own_entry(uint32_t key, int way) const {  // or 0
    const int64_t entry = recycled(key, way);
    return (entry >> 27 & 0xFFF) == (key >> 7 & 0xFFF) ? entry : 0;
  }

  const Requests& all_;
  const Lists& lists_;
  const Int first_entry_;
  const int32_t* text_ = nullptr;
  float* trust_ = nullptr;

 public:
  const Int slot;
  int root = 0;
  int32_t* cursors = nullptr;
};

struct Offer {
  float score;
  int parent, place;

  bool operator<(const Offer& other) const {  // worst first
    return std::tie(score, other.parent) < std::tie(other.score, parent);
  }
};

}  // namespace

struct Remembering {
  Requests requests;
  Lists lists;
};

extern "C" Int remember(const Remembering& args) {
  for (Int req = 0; req < args.requests.count; ++req) {
    if (Request request(args.requests, args.lists, req); request.is_decoding()) request.remember();
  }
  return 0;
}

struct Recycling {
  Requests requests;
  Trees trees;
  Array<const int32_t> cu_num_logits;
  Array<const float> scores;
  Array<const int64_t> tokens;
  Array<const float> log_totals;
  Int k;
};

extern "C" Int recycle(const Recycling& args) {
  const Lists none{};
  for (Int req = 0; req < args.requests.count; ++req) {
    Request request(args.requests, none, req);
    const Int first = args.cu_num_logits.data[req], size = args.cu_num_logits.data[req + 1] - first;
    if (!request.is_decoding() || size < 2) continue;
    const Int column = request.slot * args.trees.budget - 1;
    const auto token_of = [&](Int node) {
      return node ? args.trees.tokens.data[column + node] : request.token_at(request.root);
    };
    for (Int node = 0; node < size && token_of(node) >= 0; ++node) {
      const int32_t before = node ? token_of(args.trees.parents.data[column + node])
                                  : request.token_at(request.root - 1);
      for (Int at = (first + node) * args.k; at < (first + node + 1) * args.k; ++at) {
        const float chance = std::exp(args.scores.data[at] - args.log_totals.data[first + node]);
        request.recycle(before, token_of(node), args.tokens.data[at], chance);
      }
    }
  }
  return 0;
}

struct Growing {
  Requests requests;
  Lists lists;
  Trees trees;
  Array<const bool> chain_only;
  Array<const float> weights;
  Int max_depth, size;
};

extern "C" Int grow(const Growing& args) {
  const Trees& trees = args.trees;
#pragma omp parallel for schedule(dynamic) if (args.requests.count > 1)
  for (Int req = 0; req < args.requests.count; ++req) {
    Request request(args.requests, args.lists, req);
    if (!request.is_decoding()) continue;
    thread_local std::vector<Children> children;
    if (Int(children.size()) < args.size) children.resize(args.size);
    std::vector<Node> nodes{request.root_node()};
    std::priority_queue<Offer> frontier;
    const auto offer = [&](int parent) {
      const auto& all = children[parent].all;
      const auto is_worse = [](const auto& a, const auto& b) { return a.score < b.score; };
      const auto best = std::max_element(all.begin(), all.end(), is_worse);
      if (best != all.end() && best->score > -INFINITY) {
        frontier.push({nodes[parent].score + best->score, parent, int(best - all.begin())});
      }
    };

    Int column = request.slot * trees.budget;
    const Int end = column + trees.budget;
    for (int newest = 0; newest < args.size; ++newest, ++column) {
      if (nodes[newest].depth < args.max_depth) {
        request.score(nodes[newest], args.weights.data, children[newest]);
        offer(newest);
      }
      if (frontier.empty()) break;
      const Offer best = frontier.top();
      frontier.pop();
      Candidate& edge = children[best.parent].all[best.place];
      nodes.push_back(Request::child_of(nodes[best.parent], children[best.parent], edge));
      // Where the drafter gives a token little chance, the credit is the context's.
      const bool is_lookup = edge.is_copied && (!edge.is_drafted || edge.score > edge.log_chance);
      trees.tokens.data[column] = edge.token;
      trees.parents.data[column] = best.parent;
      trees.origins.data[column] = nodes.back().on_spine ? kSpine : is_lookup ? kLookup : kSide;
      trees.scores.data[column] = best.score;
      edge.score = -INFINITY;
      if (!args.chain_only.data[request.slot]) offer(best.parent);
    }
    request.cursors[kDistance] = children[0].distance;
    for (; column < end; ++column) {
      trees.tokens.data[column] = -1, trees.parents.data[column] = 0;
      trees.origins.data[column] = 0, trees.scores.data[column] = -INFINITY;
    }
  }
  return 0;
}

struct Describing {
  Requests requests;  // one
  Lists lists;
  Array<const int32_t> path;
  Int length;
  Array<float> features;  // kOwn + kShared for each candidate
  Array<int32_t> sizes, picks;
};

// For fitting: the candidates of each node on a path, as far as they hold it. Returns how many.
extern "C" Int describe(const Describing& args) {
  Request request(args.requests, args.lists, 0);
  Node node = request.root_node();
  Children children;
  float* out = args.features.data;
  for (Int depth = 0; depth < args.length; ++depth) {
    request.gather(node, children);
    if (depth == 0) request.cursors[kDistance] = children.distance;
    for (const Candidate& one : children.all) {
      out = std::copy_n(request.describe(node, children, one).begin(), kOwn, out);
      out = std::copy_n(children.shared.begin(), kShared, out);
    }
    const auto is_next = [&](const Candidate& one) { return one.token == args.path.data[depth]; };
    const auto next = std::find_if(children.all.begin(), children.all.end() - 1, is_next);
    args.sizes.data[depth] = children.all.size();
    args.picks.data[depth] = next - children.all.begin();
    if (next->token < 0) return depth + 1;
    node = Request::child_of(node, children, *next);
  }
  return args.length;
}
