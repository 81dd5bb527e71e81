"""Whether the host platform has its C++ kernels."""

from functools import cache

import torch
from vllm.logger import init_logger

from vllm_ddtree.ops.backend import Backend, choose_by_build

logger = init_logger(f"vllm.{__name__}")

LIBRARIES = (
    "layers",
    "experts",
    "attention",
    "sampling",
    "processors",
    "step",
    "drafting",
    "states",
)


@cache
def host_backend() -> Backend:
    """`cpp` if the kernels build, or else `torch`, with one notice."""
    choice = choose_by_build("auto", torch.device("cpu"), LIBRARIES)
    if choice.backend != "cpp":
        logger.warning(
            "The host platform runs on torch and Triton's interpreter, many times slower: %s",
            choice.reason,
        )
    return choice.backend
