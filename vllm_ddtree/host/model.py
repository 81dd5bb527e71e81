"""Puts a loaded model's layers on the host's kernels. The original weights stay in place."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    UnquantizedEmbeddingMethod,
)

from vllm_ddtree.host import block, custom_ops, decoder, drafter_blocks
from vllm_ddtree.host.linear import Linear, pack_linear
from vllm_ddtree.ops.backend import Backend


def accelerate(models: Iterable[nn.Module], backend: Backend, fuse_blocks: bool) -> None:
    """Call it again after the weights change."""
    modules = list(dict.fromkeys(module for model in models for module in model.modules()))
    fused: set[nn.Module] = set()
    if fuse_blocks and backend == "cpp":
        for module in modules:
            fused.update(block.fuse(module), drafter_blocks.fuse(module))
        for module in modules:
            decoder.fuse(module)
    products = _Products(backend)
    for module in modules:
        if block.is_unquantized(module) and hasattr(module, "weight"):
            module.quant_method._gemm_impl = products.apply
            if module not in fused and module.weight.dim() == 2 and module.weight.numel():
                products.get(module.weight)
        elif type(getattr(module, "quant_method", None)) is UnquantizedEmbeddingMethod:
            # An embedding may serve as the head too; if so, it is packed at first use.
            module.quant_method.apply = products.apply_head
            if isinstance(module, ParallelLMHead):
                products.get(module.weight)
        elif backend == "cpp" and block.is_plain_norm(module):
            module._forward_method = partial(_rms_norm, module)
        elif backend == "cpp" and type(module) is SiluAndMul:
            module._forward_method = custom_ops.silu_and_mul
        elif getattr(module, "_fused_kv_weight", None) is not None:
            # The DFlash drafter's context projection, which it otherwise gives to `F.linear`.
            project = pack_linear(module._fused_kv_weight, module._fused_kv_bias, backend)
            module._context_kv_proj, module._fused_kv_weight = project, None


class _Products:
    """Packs each weight once, though several layers may share it."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._packed: dict[int, tuple[torch.Tensor, Linear]] = {}

    def get(self, weight: torch.Tensor) -> Linear:
        if id(weight) not in self._packed:
            self._packed[id(weight)] = weight, pack_linear(weight, None, self._backend)
        return self._packed[id(weight)][1]

    def apply(
        self, layer: nn.Module, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor:
        out = self.get(weight)(x)
        return out if bias is None else out.add_(bias)

    def apply_head(
        self, layer: nn.Module, x: torch.Tensor, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        return self.apply(layer, x, layer.weight, bias)


def _rms_norm(norm: Any, x: torch.Tensor, residual: torch.Tensor | None = None) -> Any:
    if residual is not None:
        x = x + residual
    out = x.new_empty(x.shape)
    custom_ops.rms_norm(out, x, norm.weight, norm.variance_epsilon)
    return out if residual is None else (out, x)
