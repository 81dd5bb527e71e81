"""What the Triton kernels share."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl


def jit_kernel(aligned: tuple[str, ...] = ()) -> Callable[[Callable[..., None]], Any]:
    """`triton.jit`, specialised only on constants, types and the `aligned` arguments.

    Sizes and the addresses of slices change from step to step, and must not start a compiler.
    """

    def decorate(function: Callable[..., None]) -> Any:
        varying = [
            name
            for name, parameter in inspect.signature(function).parameters.items()
            if parameter.annotation is not tl.constexpr and name not in aligned
        ]
        return triton.jit(function, do_not_specialize=varying)

    return decorate


def power_of_two(size: int, least: int) -> int:
    return 1 << (max(size, least) - 1).bit_length()


def require_dense(*tensors: torch.Tensor | None) -> None:
    for tensor in tensors:
        if tensor is not None and not tensor.is_contiguous():
            raise ValueError(
                f"the triton back end needs a dense tensor, but got shape {tuple(tensor.shape)} "
                f"and strides {tensor.stride()}"
            )
