// Where a tensor's kernels run. The emulator under tests/ replaces this header.
#pragma once

#include <torch/csrc/inductor/aoti_torch/c/shim.h>
#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/tensor.h>

namespace ddtree {

// Makes the query's GPU the current one while it lives.
class Placement {
 public:
  explicit Placement(const torch::stable::Tensor& query) : device(gpu_of(query)), guard_(device) {
    STD_TORCH_CHECK(aoti_torch_get_current_cuda_stream(device, &stream) == AOTI_TORCH_SUCCESS,
                    "cannot get the current stream of GPU ", device);
  }

  const int device;
  void* stream = nullptr;

 private:
  static int gpu_of(const torch::stable::Tensor& query) {
    STD_TORCH_CHECK(query.is_cuda(), "query is not on a GPU, where the CUDA op runs");
    return query.get_device_index();
  }

  torch::stable::accelerator::DeviceGuard guard_;
};

}  // namespace ddtree
