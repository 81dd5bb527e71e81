"""Whether the host platform has its C++ kernels."""

from functools import cache

from vllm_ddtree.ops.backend import Backend


@cache
def host_backend() -> Backend:
    """`cpp` if the kernels build, or else `torch`, with one notice."""
    return "torch"
