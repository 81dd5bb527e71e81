"""Without a GPU, tests run on the host platform, and Triton kernels in its interpreter."""

import os

import torch

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
    os.environ.setdefault("VLLM_DDTREE_PLATFORM", "cpu")
