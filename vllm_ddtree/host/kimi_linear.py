"""Kimi Linear's own MLA layer, with the host's back end in place of its two fused CUDA kernels."""

from typing import Any

import torch
from torch import nn
from vllm.models.kimi_k3.nvidia.mla import MultiHeadLatentAttention


def take_over(model: nn.Module) -> None:
    for layer in model.modules():
        if type(layer) is MultiHeadLatentAttention:
            unfused = _Unfused(layer)
            layer._decode_concat_cache = unfused.decode
            layer._forward_prefill_fused = unfused.prefill


class _Unfused:
    """The model has no rope, so the positions and their table are None."""

    def __init__(self, layer: nn.Module) -> None:
        self._layer = layer

    def decode(
        self,
        ql_nope: torch.Tensor,
        q_pe: torch.Tensor,
        latents: torch.Tensor,
        k_pe: torch.Tensor,
        positions: None,
        cos_sin_cache: None,
        slots: torch.Tensor,
    ) -> torch.Tensor:
        self._write(latents, k_pe, slots)
        return torch.cat([ql_nope, q_pe], dim=-1)

    def prefill(
        self,
        query: torch.Tensor,
        latents: torch.Tensor,
        k_pe: torch.Tensor,
        positions: None,
        cos_sin_cache: None,
        slots: torch.Tensor,
        metadata: Any,
        out: torch.Tensor,
    ) -> None:
        layer = self._layer
        self._write(latents, k_pe, slots)
        layer.impl.forward_mha(query, latents, k_pe, layer.kv_cache, metadata, layer._k_scale, out)

    def _write(self, latents: torch.Tensor, k_pe: torch.Tensor, slots: torch.Tensor) -> None:
        layer = self._layer
        cache = layer.kv_cache, slots, layer.kv_cache_dtype, layer._k_scale
        layer.impl.do_kv_cache_update(latents, k_pe, *cache)
