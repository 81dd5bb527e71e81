"""The MLA layer of Kimi Linear and of Kimi's DSpark, without its fused CUDA kernels."""

from typing import Any

import torch
from torch import nn
from vllm.models.kimi_k3.nvidia import mla

from vllm_ddtree.host.custom_ops import rms_norm, rotary_embedding


def take_over(model: nn.Module) -> None:
    mla.fused_q_kv_rmsnorm = _normalize_both
    for layer in model.modules():
        if isinstance(layer, mla.MultiHeadLatentAttention):
            unfused = _Unfused(layer)
            layer._decode_concat_cache = unfused.decode
            layer._forward_prefill_fused = unfused.prefill
        elif hasattr(layer, "_has_uniform_block_layout"):
            # DSpark then writes its context through each layer's back end, and not in one kernel.
            vars(layer)["_has_uniform_block_layout"] = lambda layers: False


def _normalize_both(
    q: torch.Tensor, kv: torch.Tensor, q_weight: torch.Tensor, kv_weight: torch.Tensor, eps: float
) -> tuple[torch.Tensor, torch.Tensor]:
    q_out, kv_out = q.new_empty(q.shape), kv.new_empty(kv.shape)
    rms_norm(q_out, q, q_weight, eps)
    rms_norm(kv_out, kv, kv_weight, eps)
    return q_out, kv_out


class _Unfused:
    """Kimi Linear has no rope, so its positions and their table are None. DSpark never prefills."""

    def __init__(self, layer: nn.Module) -> None:
        self._layer = layer

    def decode(
        self,
        ql_nope: torch.Tensor,
        q_pe: torch.Tensor,
        latents: torch.Tensor,
        k_pe: torch.Tensor,
        positions: torch.Tensor | None,
        cos_sin_cache: torch.Tensor | None,
        slots: torch.Tensor,
    ) -> torch.Tensor:
        if positions is not None and cos_sin_cache is not None:
            q_pe, k_pe, table = q_pe.contiguous(), k_pe.contiguous(), cos_sin_cache.to(q_pe.dtype)
            rotary_embedding(positions, q_pe, k_pe, q_pe.shape[-1], table, is_neox=False)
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
