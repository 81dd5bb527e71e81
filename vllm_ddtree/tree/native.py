"""Passes tensors to the C++ tree kernels."""

from collections.abc import Callable
from ctypes import c_int64

import torch

from vllm_ddtree.ops import native
from vllm_ddtree.tree.structs import Edges


def bind(library: str, name: str, num_arguments: int) -> Callable[..., None]:
    """A function of `csrc/host/<library>.cpp` whose arguments are all addresses or int64."""
    function = getattr(native.load(library), name)
    function.argtypes = [c_int64] * num_arguments
    function.restype = None
    return function


def address(tensor: torch.Tensor, dtype: torch.dtype) -> int:
    """Where a tensor starts. C++ would misread any other layout without a word."""
    if tensor.dtype is not dtype or not tensor.is_cpu or not tensor.is_contiguous():
        raise ValueError(
            f"the cpp back end needs a dense {dtype} tensor on a CPU, but got {tensor.dtype} of "
            f"shape {tuple(tensor.shape)} and strides {tensor.stride()} on {tensor.device}"
        )
    return tensor.data_ptr()


def edge_arguments(edges: Edges) -> tuple[int, ...]:
    """How the functions of csrc/host/growth.cpp take edges."""
    return (
        address(edges.tokens, torch.int32),
        address(edges.scores, torch.float32),
        address(edges.links, torch.int32),
        edges.size,
    )
