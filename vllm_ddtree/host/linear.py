"""Linear layers with their weights packed for the CPU."""

import mmap
from collections.abc import Callable
from contextlib import suppress
from functools import cache

import torch

from vllm_ddtree.ops import native
from vllm_ddtree.ops.backend import Backend

Linear = Callable[[torch.Tensor], torch.Tensor]

_HUGE_PAGE = 2 << 20
_ARENA_BYTES = 64 << 20


def pack_linear(weight: torch.Tensor, bias: torch.Tensor | None, backend: Backend) -> Linear:
    """`x -> F.linear(x, weight, bias)`, for the weight as it is now."""
    if not weight.numel():  # a Markov head of rank 0
        return lambda x: torch.nn.functional.linear(x, weight, bias)
    if backend == "cpp":
        return PackedLinear(weight, bias)
    ops = torch.ops.mkldnn
    if torch.backends.mkldnn.is_available() and (
        weight.dtype == torch.float32
        or (weight.dtype == torch.bfloat16 and ops._is_mkldnn_bf16_supported())
    ):
        packed = ops._reorder_linear_weight(weight.detach(), 16)
        return lambda x: ops._linear_pointwise(x, packed, bias, "none", [], "")
    return lambda x: torch.nn.functional.linear(x, weight, bias)


class PackedLinear:
    """A `Matrix` of csrc/host/matmul.h. If `gated`, it gives `silu(first half) * second half`."""

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None, gated: bool = False):
        weight = weight.detach().contiguous()
        self.num_outputs, self.num_inputs = len(weight) // (1 + gated), weight.shape[1]
        self.bias = bias
        # An fp32 model from a bf16 checkpoint loses nothing in half the bytes.
        exact = native.kernel("layers", "exact_in_bf16")(native.pack(weight, weight.numel()))
        shape = native.pack(self.num_inputs, self.num_outputs, gated, bias)
        size = native.kernel("layers", "packed_size")(native.pack(None) + shape)
        self.panels = _arena().zeros(size, torch.bfloat16 if exact else torch.float32)
        self.struct = native.pack(self.panels) + shape
        native.kernel("layers", "pack")(self.struct + native.pack(weight))
        self._multiply = native.kernel("layers", "linear")

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        *leading, size = x.shape
        if size != self.num_inputs:
            raise ValueError(f"the input has {size} features, but the layer has {self.num_inputs}")
        x = x.contiguous()
        out = x.new_empty((*leading, self.num_outputs))
        self._multiply(self.struct + native.pack(x, size, x.numel() // size, out))
        return out


class _Arena:
    """Memory in huge pages, shared by small matrices. Page walks would slow their stream."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def zeros(self, size: int, dtype: torch.dtype) -> torch.Tensor:
        num_bytes = size * dtype.itemsize
        if num_bytes > len(self._free):
            length = max(num_bytes, _ARENA_BYTES) + 2 * _HUGE_PAGE
            region = mmap.mmap(-1, length, flags=mmap.MAP_PRIVATE)
            with suppress(AttributeError, OSError):
                region.madvise(mmap.MADV_HUGEPAGE)
            memory = torch.frombuffer(region, dtype=torch.uint8)
            self._free = memory[-memory.data_ptr() % _HUGE_PAGE :]
        taken, self._free = self._free[:num_bytes], self._free[num_bytes:]
        return taken.view(dtype)


_arena = cache(_Arena)
