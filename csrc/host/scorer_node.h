// Scores a node's children. vllm_ddtree/tree/scorer/reference.py defines the features.
#pragma once

#include <array>
#include <tuple>

#include "gumbel.h"
#include "scorer_tables.h"

// As in vllm_ddtree/tree/scorer/layout.py.
constexpr int kWindow = 16, kSources = kOrders * kWays, kDrafted = 15;
constexpr int kOwn = 22, kShared = 14, kHidden = 32;
constexpr float kLeast = -8;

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

class Scorer : public Tables {
 public:
  using Tables::Tables;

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
};
