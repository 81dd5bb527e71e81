// One warp's rows: their queries, running softmax and outputs, all in registers.
//
// In an MMA's result, the four lanes of quad q hold rows q and q + 8 of a 16-row slab (its two
// "halves"), and each of them two adjacent columns of every 8.
#pragma once

#include "kv_loader.cuh"
#include "mask.cuh"

namespace ddtree {

// Lane i of a quad gives up `words[j]` for lane j's `words[i]`.
__device__ __forceinline__ void transpose_in_quad(uint32_t (&words)[4]) {
#pragma unroll
  for (int bit = 1; bit <= 2; bit *= 2) {
    const bool upper = lane_id() & bit;
#pragma unroll
    for (int low = 0; low < 4; ++low) {
      if (low & bit) continue;
      const uint32_t received = ptx::shuffle_xor(upper ? words[low] : words[low + bit], bit);
      words[low] = upper ? received : words[low];
      words[low + bit] = upper ? words[low + bit] : received;
    }
  }
}

template <class Tile, Dtype T, bool kFp8>
class WarpRows {
 public:
  __device__ WarpRows(const Arguments& args, const Work& work) : args_(args), work_(work) {
    scale_ = args.scale * (args.k_scale ? *args.k_scale : 1.0f) * kLog2E;
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      start_softmax(slab, 0);
      start_softmax(slab, 1);
      load_queries(slab);  // last: shuffling them into place takes every spare register
    }
  }

  __device__ bool has_rows() const { return first_row() < work_.end_row; }

  // Takes in the keys from `tile_key` on, which are at byte `tile` of shared memory.
  __device__ void attend(int tile, int tile_key) {
    const bool masked = needs_mask(args_, work_, tile_key);
    uint32_t visible = ~0u;  // lane i holds the mask of the warp's row i
    if (masked) visible = visible_keys(args_, work_, token_of(lane_id()), tile_key);
#pragma unroll 1
    for (int key = 0; key < kTileKeys; key += Tile::kStepKeys) {
      Scores scores = {};
      score(scores, tile + key * Tile::kEntryBytes);
      if constexpr (Tile::kDimWarps > 1) add_partner_scores(scores);
      scale(scores);
      if (masked) hide(scores, visible >> key);
      exponentiate(scores);
      add_values(scores, tile + key * Tile::kEntryBytes);
    }
  }

  // Writes normalised rows to the output, or to the workspace if the request is split.
  __device__ void store() const {
    const float v_scale = args_.v_scale ? *args_.v_scale : 1.0f;
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      store_row(slab, 0, v_scale);
      store_row(slab, 1, v_scale);
    }
  }

 private:
  static constexpr int kSlabs = Tile::kSlabs;
  static constexpr int kOctets = Tile::kStepKeys / 8;
  // A run is 32 columns: one chunk for each lane of a quad.
  static constexpr int kKeyRuns = Tile::kHeadSize / 32 / Tile::kDimWarps;
  static constexpr int kValueRuns = Tile::kValueSize / 32 / Tile::kDimWarps;
  static constexpr int kRunStride = 4 * Tile::kDimWarps;  // in chunks
  // Weights may grow to 2^8 before the running maximum moves, which makes rescaling rare.
  static constexpr float kHeadroom = 8.0f;
  using Scores = float[kSlabs][kOctets][4];

  static __device__ int row_warp() { return threadIdx.x / 32 / Tile::kDimWarps; }
  static __device__ int first_chunk() { return threadIdx.x / 32 % Tile::kDimWarps * 4; }
  static __device__ int own_chunk() { return first_chunk() + lane_id() % 4; }
  static __device__ int own_row(int slab, int half) { return 16 * slab + 8 * half + lane_id() / 4; }

  __device__ int first_row() const { return work_.first_row + row_warp() * Tile::kWarpRows; }
  // Rows past the end repeat the last one, and are not stored.
  __device__ int clamped(int row) const { return min(first_row() + row, work_.end_row - 1); }
  __device__ int token_of(int row) const { return args_.group.quotient(clamped(row)); }
  __device__ int head_of(int row) const {
    return work_.kv_head * args_.group.value + args_.group.remainder(clamped(row));
  }

  __device__ const uint4* query_chunks(int row) const {
    const char* query = row_address(args_.query, work_.query_start + token_of(row), head_of(row));
    return reinterpret_cast<const uint4*>(query) + own_chunk();
  }

  // A dot product may take its columns in any order. So a lane feeds 8 adjacent columns of
  // query and key to two MMAs, and both come by plain 16-byte loads.
  __device__ void load_queries(int slab) {
    const uint4 *top = query_chunks(own_row(slab, 0)), *bottom = query_chunks(own_row(slab, 1));
#pragma unroll
    for (int run = 0; run < kKeyRuns; ++run) {
      const uint4 a = top[run * kRunStride], b = bottom[run * kRunStride];
      queries_[slab][run][0] = make_uint4(a.x, b.x, a.y, b.y);
      queries_[slab][run][1] = make_uint4(a.z, b.z, a.w, b.w);
    }
  }

  // A sink is a key that was seen before all others and has no value.
  __device__ void start_softmax(int slab, int half) {
    float sink = -INFINITY;
    if (work_.adds_sinks) {
      const int head = head_of(own_row(slab, half));
      sink = args_.float_sinks ? static_cast<const float*>(args_.sinks)[head]
                               : ptx::to_float<T>(static_cast<const uint16_t*>(args_.sinks)[head]);
    }
    max_[slab][half] = fmaxf(sink * kLog2E, kLowestScore);
    sum_[slab][half] = sink * kLog2E > kLowestScore && lane_id() % 4 == 0 ? 1.0f : 0.0f;
  }

  __device__ void score(Scores& scores, int entries) const {
    const TileCursor<Tile> keys(entries, lane_id() / 4, own_chunk());
#pragma unroll
    for (int run = 0; run < kKeyRuns; ++run) {
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet) {
        const uint4 key = ptx::load_fragment(keys.at(8 * octet, run * kRunStride));
#pragma unroll
        for (int slab = 0; slab < kSlabs; ++slab) {
          ptx::mma<T>(scores[slab][octet], queries_[slab][run][0], key.x, key.y);
          ptx::mma<T>(scores[slab][octet], queries_[slab][run][1], key.z, key.w);
        }
      }
    }
  }

  // Two warps each hold half of every dot product. Both end with the same bits.
  __device__ void add_partner_scores(Scores& scores) const {
    static_assert(Tile::kDimWarps == 2 && Tile::kStepKeys == kTileKeys,
                  "only the barrier between tiles keeps one exchange from the next");
    float4* exchange =
        reinterpret_cast<float4*>(ptx::shared_memory() + SharedLayout<Tile, kFp8>::kExchange);
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      const float* own = scores[0][octet];
      exchange[octet * Tile::kThreads + threadIdx.x] = {own[0], own[1], own[2], own[3]};
    }
    ptx::sync_group<64>(1 + row_warp());
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      const float4 other = exchange[octet * Tile::kThreads + (threadIdx.x ^ 32)];
      float* own = scores[0][octet];
      own[0] += other.x, own[1] += other.y, own[2] += other.z, own[3] += other.w;
    }
  }

  // Calls visit(score, slab, half, key), with `key` counted from the lane's first.
  template <class Visit>
  static __device__ __forceinline__ void for_each(Scores& scores, Visit visit) {
#pragma unroll
    for (int i = 0; i < kSlabs * kOctets * 4; ++i) {
      const int slab = i / 4 / kOctets, octet = i / 4 % kOctets;
      visit(scores[slab][octet][i % 4], slab, i % 4 / 2, 8 * octet + i % 2);
    }
  }

  // To logits in base 2.
  __device__ void scale(Scores& scores) const {
    if (args_.soft_cap == 0.0f) {
      for_each(scores, [&](float& score, int, int, int) { score *= scale_; });
      return;
    }
    // tanh(x) = 1 - 2 / (1 + e^2x). The tanh instruction is good to only 11 bits.
    const float inner = 2.0f * scale_ * ptx::reciprocal(args_.soft_cap);
    const float cap = args_.soft_cap * kLog2E;
    for_each(scores, [&](float& score, int, int, int) {
      score = cap - 2.0f * cap * ptx::reciprocal(1.0f + ptx::exp2(score * inner));
    });
  }

  static __device__ void hide(Scores& scores, uint32_t visible) {
    uint32_t bits[kSlabs][2];
#pragma unroll
    for (int i = 0; i < 2 * kSlabs; ++i) {
      bits[i / 2][i % 2] = ptx::shuffle(visible, own_row(i / 2, i % 2)) >> lane_id() % 4 * 2;
    }
    for_each(scores, [&](float& score, int slab, int half, int key) {
      if (!(bits[slab][half] >> key & 1)) score = -INFINITY;
    });
  }

  __device__ void exponentiate(Scores& scores) {
    float highest[kSlabs][2] = {};
    bool outgrown = false;
    for_each(scores, [&](float& score, int slab, int half, int key) {
      highest[slab][half] = key ? fmaxf(highest[slab][half], score) : score;
    });
#pragma unroll
    for (int i = 0; i < 2 * kSlabs; ++i) {
      outgrown |= highest[i / 2][i % 2] > max_[i / 2][i % 2] + kHeadroom;
    }
    if (ptx::any_lane(outgrown)) {
#pragma unroll
      for (int i = 0; i < 2 * kSlabs; ++i) raise_max(i / 2, i % 2, highest[i / 2][i % 2]);
    }
    for_each(scores, [&](float& score, int slab, int half, int) {
      score = ptx::exp2(score - max_[slab][half]);
      sum_[slab][half] += score;
    });
  }

  __device__ void raise_max(int slab, int half, float highest) {
    const float raised = fmaxf(max_[slab][half], max_lanes<1, 4>(highest));
    const float factor = ptx::exp2(max_[slab][half] - raised);
    max_[slab][half] = raised;
    sum_[slab][half] *= factor;
#pragma unroll
    for (int chunk = 0; chunk < 4 * kValueRuns; ++chunk) {
      out_[slab][chunk][2 * half] *= factor;
      out_[slab][chunk][2 * half + 1] *= factor;
    }
  }

  __device__ void add_values(const Scores& weights, int entries) {
    const TileCursor<Tile> values(entries, lane_id() % 16, first_chunk() + lane_id() / 16);
#pragma unroll
    for (int octet = 0; octet < kOctets; octet += 2) {
      uint4 packed[kSlabs];
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        const float *left = weights[slab][octet], *right = weights[slab][octet + 1];
        packed[slab] = {ptx::pack<T>(left[0], left[1]), ptx::pack<T>(left[2], left[3]),
                        ptx::pack<T>(right[0], right[1]), ptx::pack<T>(right[2], right[3])};
      }
#pragma unroll
      for (int chunk = 0; chunk < 4 * kValueRuns; chunk += 2) {
        const int stored = Tile::kValueStart / 8 + chunk / 4 * kRunStride + chunk % 4;
        const uint4 value = ptx::load_matrices_transposed(values.at(8 * octet, stored));
#pragma unroll
        for (int slab = 0; slab < kSlabs; ++slab) {
          ptx::mma<T>(out_[slab][chunk], packed[slab], value.x, value.y);
          ptx::mma<T>(out_[slab][chunk + 1], packed[slab], value.z, value.w);
        }
      }
    }
  }

  __device__ void store_row(int slab, int half, float v_scale) const {
    const int row = own_row(slab, half), token = token_of(row), head = head_of(row);
    const bool live = first_row() + row < work_.end_row, split = work_.partial >= 0;
    const int64_t partial_row = args_.partial_row(work_.partial, token, head);
    const float sum = sum_lanes<1, 4>(sum_[slab][half]);
    if (live && own_chunk() == 0) {
      const float lse = max_[slab][half] + ptx::log2(sum);
      if (split) {
        args_.partial_lse[partial_row] = lse;
      } else if (args_.lse) {
        args_.lse[head * args_.lse_stride + work_.query_start + token] = lse * kLn2;
      }
    }
    char* target = split ? args_.partial_out + partial_row * (2 * Tile::kValueSize)
                         : row_address(args_.out, work_.query_start + token, head);
    uint4* chunks = reinterpret_cast<uint4*>(target) + own_chunk();
    const float factor = sum == 0.0f ? 0.0f : v_scale * ptx::reciprocal(sum);
#pragma unroll
    for (int run = 0; run < kValueRuns; ++run) {
      uint32_t words[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float* pair = out_[slab][4 * run + i] + 2 * half;
        words[i] = ptx::pack<T>(pair[0] * factor, pair[1] * factor);
      }
      transpose_in_quad(words);
      if (live) chunks[run * kRunStride] = {words[0], words[1], words[2], words[3]};
    }
  }

  const Arguments& args_;
  const Work& work_;
  float scale_;
  uint4 queries_[kSlabs][kKeyRuns][2];
  float out_[kSlabs][4 * kValueRuns][4] = {};
  float max_[kSlabs][2], sum_[kSlabs][2];  // a lane sums only its own keys
};

}  // namespace ddtree
