// A request's tables for the scorer, as vllm_ddtree/tree/scorer/layout.py describes them.
#pragma once

#include "simd.h"

constexpr int kOrders = 4, kWays = 6, kSparsest = 4;
constexpr int kRecycledWays = 16, kSiblingWays = 8, kRecycledSize = 8192;
constexpr int kLevels = 15, kField = (1 << 20) - 1;
constexpr float kFaintest = 0.01f, kKeep = 0.9f;
enum Cursor { kIndexed, kDistance, kLastRoot, kLastChoice, kCursors };
enum Trust { kHits, kExpected, kTrials, kLastChance, kTrusts };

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

inline uint32_t scramble(int32_t token, int back) {
  uint32_t bits = (uint32_t(token) + 1 + back * 0x632BE5ABu) * 0x9E3779B1u;
  return (bits ^ bits >> 15) * 0x85EBCA6Bu;
}

class Tables {
 public:
  Tables(const Requests& all, const Lists& lists, Int req)
      : slot(all.slots.data[req]), all_(all), lists_(lists), first_entry_(req * lists.size) {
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

  const Int slot;
  int root = 0;
  int32_t* cursors = nullptr;

 protected:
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
};
