"""Without a GPU, tests run on the host platform, and Triton kernels in its interpreter."""

import os

import torch

# Otherwise vLLM reports usage, and finds its own address by a route to the internet.
os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
    os.environ.setdefault("VLLM_DDTREE_PLATFORM", "cpu")
