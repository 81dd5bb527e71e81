"""Without a GPU, tests run on the host platform, and Triton kernels in its interpreter."""

import os

import torch

# Otherwise vLLM reports usage, and finds its own address by a route to the internet.
os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
    os.environ.setdefault("VLLM_DDTREE_PLATFORM", "cpu")


def pytest_addoption(parser):
    """For tests/e2e. They are here because pytest reads no deeper conftest before its options."""
    add = parser.getgroup("ddtree", "the pair that tests/e2e runs").addoption
    add("--target", help="a folder or Hub name; by default a miniature")
    add("--drafter", help="its DFlash drafter")
    add("--budget", type=int, default=15, help="num_speculative_tokens")
    add("--engine-args", default="{}", help="more arguments of LLM, as JSON")
    add("--min-acceptance", type=float, default=1.5, help="tokens a step that greedy must reach")
    add("--near-tie", type=float, default=0.5, help="the logit gap that 16-bit rounding may flip")
