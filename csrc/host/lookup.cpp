// Context lookup; vllm_ddtree/tree/lookup/reference.py is its definition.

#include <algorithm>
#include <cmath>
#include <cstdint>

namespace {

// As in vllm_ddtree/tree/lookup/constants.py.
constexpr int kSources = 8, kWindow = 16, kLookahead = 3, kCandidates = 8, kFeatures = 11;
constexpr float kFreeVotes = 16.f, kFloor = 0.05f, kMinReach = 0.002f, kMaxWeight = 0.995f;

constexpr int kChunk = 256;  // positions scored at a time

struct History {
  int32_t run = 0, likeness = 0;

  void advance(bool matches) {
    const int32_t mask = -int32_t{matches};
    run = std::min(run + 1, kWindow) & mask;
    likeness += (64 & mask) - (likeness >> 2);
  }
  int32_t votes() const { return (4 * run + 1) << (likeness >> 5); }
};

struct Source {
  int32_t score, position;
  History history;
};

// One request's candidates, a row for each depth.
struct Drafts {
  const float *scores, *log_total;
  const int64_t *tokens;
  int64_t depth, k;

  float probability(int64_t row, int64_t rank) const {
    const float edge = scores[row * k + rank] - log_total[row];
    return std::isnan(edge) ? 0.f : std::exp(std::min(edge, 0.f));
  }
  float probability_of(int64_t row, int32_t token) const {
    for (int64_t rank = 0; row < depth && rank < std::min<int64_t>(k, kCandidates); ++rank)
      if (tokens[row * k + rank] == token) return probability(row, rank);
    return 0.f;
  }
};

// Fills `best` with the best sources, the later first among equals, and returns their number.
int find_sources(const int32_t *text, int32_t root, const Drafts &drafts, Source *best) {
  // Outside the text stands -1, and -2 where nothing is wanted, so neither ever matches.
  int32_t before[kWindow], after[kLookahead];
  for (int i = 0; i < kWindow; ++i) {
    const int32_t position = root - (kWindow - 1) + i;
    before[i] = position >= 0 && text[position] >= 0 ? text[position] : -2;
  }
  for (int i = 0; i < kLookahead; ++i) {
    const int64_t choice = i < drafts.depth ? drafts.tokens[i * drafts.k] : -1;
    after[i] = choice >= 0 ? choice : -2;
  }

  int count = 0;
  int32_t bar = 0;
  for (int32_t end = root; end > 0; end -= kChunk) {
    const int32_t start = std::max(end - kChunk, 0), size = end - start;
    int32_t near[kChunk + kWindow - 1 + kLookahead], scores[kChunk];
    for (int32_t i = 0; i < size + kWindow - 1 + kLookahead; ++i) {
      const int32_t position = start - (kWindow - 1) + i;
      near[i] = position >= 0 && position <= root ? text[position] : -1;
    }
    const auto history_at = [&](int32_t i) {
      History history;
#pragma GCC unroll 16
      for (int j = 0; j < kWindow; ++j) history.advance(near[i + j] == before[j]);
      return history;
    };
    for (int32_t i = 0; i < size; ++i) {  // vectorised by the compiler
      const History history = history_at(i);
      int32_t score = 32 * std::min(history.run, 8) + history.likeness;
      for (int j = 0; j < kLookahead; ++j) score += (48 >> j) * (near[i + kWindow + j] == after[j]);
      scores[i] = score;
    }
    for (int32_t i = size - 1; i >= 0; --i) {
      if (scores[i] <= bar) continue;
      int place = count < kSources ? count++ : kSources - 1;
      for (; place > 0 && best[place - 1].score < scores[i]; --place) best[place] = best[place - 1];
      best[place] = {scores[i], start + i, history_at(i)};
      if (count == kSources) bar = best[kSources - 1].score;
    }
  }
  return count;
}

void write_path(const int32_t *text, int32_t root, float temperature, const Drafts &drafts,
                const float *coefficients, int64_t max_len, int64_t *path, float *weights) {
  Source sources[kSources];
  const int count = find_sources(text, root, drafts, sources);
  if (count == 0) return;

  float reach = 1.f;
  for (int32_t depth = 0; depth < max_len; ++depth) {
    int32_t tokens[kSources], votes[kSources];
    for (int i = 0; i < count; ++i) {
      tokens[i] = text[sources[i].position + 1 + depth % (root - sources[i].position)];
      votes[i] = sources[i].history.votes();
    }
    int32_t token = -1;
    float most = -1.f, q = 0.f;
    for (int i = 0; i < count; ++i) {
      int32_t total = 0;
      for (int j = 0; j < count; ++j) total += tokens[j] == tokens[i] ? votes[j] : 0;
      const float probability = drafts.probability_of(depth, tokens[i]);
      const float merit = (total + kFreeVotes) * (probability + kFloor);
      if (merit > most) most = merit, token = tokens[i], q = probability;
    }
    const float confidence = depth < drafts.depth ? drafts.probability(depth, 0) : 0.f;
    if (kFreeVotes * (confidence + kFloor) > most)
      token = drafts.tokens[depth * drafts.k], q = confidence;

    int32_t votes_for = 0, votes_against = 0, run = 0, agreeing = 0;
    for (int i = 0; i < count; ++i) {
      History &history = sources[i].history;
      const bool agrees = tokens[i] == token;
      (agrees ? votes_for : votes_against) += votes[i];
      if (agrees) run = std::max(run, history.run), agreeing += history.run > 0;
      history.advance(agrees);
    }
    const float features[kFeatures] = {
        1.f,
        std::log(1.f + votes_for),
        std::log(1.f + votes_against),
        std::log(1.f + run),
        run == kWindow ? 1.f : 0.f,
        std::log(1.f + agreeing),
        q,
        std::log(1.f + 100.f * q),
        confidence,
        1.f / (depth + 1),
        temperature,
    };
    float logit = 0.f;
    for (int i = 0; i < kFeatures; ++i) logit += coefficients[i] * features[i];
    const float weight = std::min(1.f / (1.f + std::exp(-logit)), kMaxWeight);

    reach *= weight + (1.f - weight) * q;
    if (token < 0 || !(reach >= kMinReach)) return;
    path[depth] = token;
    weights[depth] = weight;
  }
}

}  // namespace

extern "C" void find_lookup(const int32_t *all_token_ids, int64_t row_stride,
                            const int32_t *lengths, const void *idx_mapping, int64_t idx_bytes,
                            const float *temperature, const float *scores, const int64_t *tokens,
                            const float *log_total, int64_t num_reqs, int64_t depth, int64_t k,
                            const float *coefficients, int64_t max_len, int64_t *paths,
                            float *weights) {
  std::fill_n(paths, num_reqs * max_len, -1);
  std::fill_n(weights, num_reqs * max_len, 0.f);
  for (int64_t request = 0; request < num_reqs; ++request) {
    const int64_t slot = idx_bytes == 8 ? static_cast<const int64_t *>(idx_mapping)[request]
                                        : static_cast<const int32_t *>(idx_mapping)[request];
    if (slot < 0) continue;
    const int64_t row = request * depth;
    const Drafts drafts{scores + row * k, log_total + row, tokens + row * k, depth, k};
    write_path(all_token_ids + slot * row_stride, lengths[slot] - 1, temperature[slot], drafts,
               coefficients, max_len, paths + request * max_len, weights + request * max_len);
  }
}
