// A stand-in for a Triton kernel takes a struct of the launch's grid and then the arguments that
// vllm_ddtree/host/kernels.py lists for it.
#pragma once

#include "simd.h"

struct Grid {
  Int x, y;
};

struct Rows {
  Tensor data;
  Int stride;
  Tensor operator[](Int row) const { return data + row * stride; }
};
