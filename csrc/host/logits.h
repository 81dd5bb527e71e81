// One row of logits in a thread's own buffer, and the passes over it that samplers need.
#pragma once

#include "launch.h"

class Logits {
 public:
  // NaN and the padding of the last vector become -inf.
  Logits(Tensor row, Int size, float temperature = 1)
      : size(size), num_vectors(ceil_div(size, kLanes)), vectors(scratch<0>(num_vectors)) {
    Floats* const to = vectors;
    Floats best = splat(-INFINITY);
    for (Int v = 0, count = num_vectors; v < count; ++v) {
      const int32_t left = size - v * kLanes;
      Floats x = row.load(v * kLanes, left);
      if (temperature != 1) x /= temperature;
      if (left < kLanes) x = lane_ids() < left ? x : splat(-INFINITY);
      to[v] = max(splat(-INFINITY), x);
      best = max(best, x);
    }
    top = max_lanes(best);
  }

  float& operator[](Int i) const { return reinterpret_cast<float*>(vectors)[i]; }

  Int argmax() const {
    for (Int v = 0; v < num_vectors; ++v) {
      if (unsigned bits = at_least(vectors[v], top)) return v * kLanes + __builtin_ctz(bits);
    }
    return 0;
  }

  void remove(Int token) {
    (*this)[token] = -INFINITY;
    Floats best = splat(-INFINITY);
    for (Int v = 0; v < num_vectors; ++v) best = max(best, vectors[v]);
    top = max_lanes(best);
  }

  Floats weights(Int v) const {
    return exp2_shifted(max(splat(-200), (vectors[v] - top) * kLog2E));
  }

  // The sum of exp(logit - top) over the logits of at least `floor`.
  double mass(float floor = -INFINITY) const {
    double total = 0;
    for (Int first = 0; first < num_vectors; first += 32) {
      Floats part = {};
      for (Int v = first; v < std::min(first + 32, num_vectors); ++v) {
        if (at_least(vectors[v], floor)) part += vectors[v] >= floor ? weights(v) : Floats{};
      }
      total += sum_lanes(part);
    }
    return total;
  }

  Int count(float floor) const {
    Ints counts = {};
    for (Int v = 0; v < num_vectors; ++v) counts -= vectors[v] >= floor;
    Int total = 0;
    for (Int i = 0; i < kLanes; ++i) total += counts[i];
    return std::min(total, size);
  }

  const Int size, num_vectors;
  Floats* const vectors;
  float top;
};

// Runs `body` on each of `count` rows, on all threads if there are several rows.
template <class Body>
void for_rows(Int count, Body body) {
#pragma omp parallel for schedule(static, 1) if (count > 1)
  for (Int row = 0; row < count; ++row) body(row);
}
