// The buffers of floats that vLLM's drafters keep between their passes.
#pragma once

#include "launch.h"

struct Planes {
  Rows rows;  // the first of each plane
  Int row_stride;
  Rows operator[](Int plane) const { return {rows[plane], row_stride}; }
};

// What the drafts were sampled from, before temperature, by request and depth.
struct DraftLogits {
  Planes values;
  Tensor planes;  // null, unless the ranks share out the requests; then -1 for another rank's

  Int plane_of(Int slot) const { return planes && slot >= 0 ? planes[slot] : slot; }
};

inline void copy_floats(Tensor to, Tensor from, Int size) {
  for (Int i = 0; i < size; i += kLanes) to.store(i, from.load(i, size - i), size - i);
}
