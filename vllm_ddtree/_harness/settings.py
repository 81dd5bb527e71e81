"""The settings of small, exact engines that stay on this machine."""

import os
from typing import Any

from vllm_ddtree.plugin import PLATFORM_VARIABLE

SMALL_ENGINE: dict[str, Any] = {
    "dtype": "float32",
    "max_model_len": 512,
    "max_num_seqs": 16,
    "max_num_batched_tokens": 2048,
    "kv_cache_memory_bytes": 2**28,
}


def ddtree(drafter: object, budget: int = 15, **options: Any) -> dict[str, Any]:
    """A speculative config. Unless told otherwise, the paper's algorithm."""
    return {
        "method": "ddtree",
        "model": str(drafter),
        "num_speculative_tokens": budget,
        "speculator_options": {"budget_policy": "fixed", "context_lookup": False} | options,
    }


def set_environment() -> None:
    """Without a GPU, pick the host platform and Triton's interpreter. Call it before vLLM loads."""
    import torch

    # Otherwise vLLM reports usage, and finds its own address by a route to the internet.
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
    if not torch.cuda.is_available():
        os.environ.setdefault("TRITON_INTERPRET", "1")
        os.environ.setdefault(PLATFORM_VARIABLE, "cpu")
