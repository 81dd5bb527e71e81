"""A Llama or Qwen3 decoder block as two C++ calls, one on each side of its attention.

The weights flush the caches at every layer, so each torch call between them runs cold. On a small
model the stock block's forty calls cost as much as its matrix products.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import nn
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding

from vllm_ddtree.host.custom_ops import pack_rotation
from vllm_ddtree.host.linear import PackedLinear
from vllm_ddtree.ops.native import kernel, pack

# Exact classes only: a subclass may compute something else.
_TRANSFORMERS_BLOCKS = {"transformers.models.llama.modeling_llama.LlamaDecoderLayer"}
_VLLM_BLOCKS = {
    "vllm.model_executor.models.qwen3.Qwen3DecoderLayer",
    "vllm.model_executor.models.qwen3_dflash.DFlashQwen3DecoderLayer",
}


def fuse(block: nn.Module) -> list[nn.Module]:
    """Replace the block's `forward` if we can, and return the linear layers that it now covers."""
    name = f"{type(block).__module__}.{type(block).__name__}"
    if name not in _TRANSFORMERS_BLOCKS | _VLLM_BLOCKS:
        return []
    attention, mlp = block.self_attn, block.mlp
    linears = [getattr(attention, name, None) for name in ("qkv_proj", "o_proj")]
    linears += [getattr(mlp, name, None) for name in ("gate_up_proj", "down_proj")]
    norms = [block.input_layernorm, block.post_attention_layernorm]
    norms += [getattr(attention, name, None) for name in ("q_norm", "k_norm")]
    layer = getattr(attention, "attn", None)
    if not (
        all(is_unquantized(linear) and linear.tp_size == 1 for linear in linears)
        and all(norm is None or is_plain_norm(norm) for norm in norms)
        and any(type(module) is SiluAndMul for module in mlp.modules())
        and type(layer) is Attention
        and layer.query_quant is None
        and layer.kv_sharing_target_layer_name is None
        and not layer.attn_backend.forward_includes_kv_cache_update
        and getattr(attention, "v_scale", None) is None
        and (name in _TRANSFORMERS_BLOCKS or type(attention.rotary_emb) is RotaryEmbedding)
    ):
        return []
    fused = FusedBlock(layer, linears, norms, getattr(attention, "rotary_emb", None))
    block.forward = fused.as_transformers if name in _TRANSFORMERS_BLOCKS else fused.as_vllm
    return linears


def is_unquantized(linear: Any) -> bool:
    return type(getattr(linear, "quant_method", None)) is UnquantizedLinearMethod


def is_plain_norm(norm: Any) -> bool:
    return (
        isinstance(norm, RMSNorm)
        and type(norm).forward_native is RMSNorm.forward_native
        and norm.has_weight
        and norm.variance_size_override is None
    )


class _Workspace(NamedTuple):
    struct: bytes
    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    attended: torch.Tensor
    activated: torch.Tensor


@lru_cache(maxsize=4)  # blocks run one at a time, and the next step's size is often the same
def _workspace(num_tokens: int, shape: tuple[int, int, int, int], dtype: torch.dtype) -> _Workspace:
    num_heads, num_kv_heads, head_size, intermediate_size = shape
    qkv = torch.empty(num_tokens, num_heads + 2 * num_kv_heads, head_size, dtype=dtype)
    attended = torch.zeros(num_tokens, num_heads, head_size, dtype=dtype)
    activated = torch.empty(num_tokens, intermediate_size, dtype=dtype)
    views = qkv.split([num_heads, num_kv_heads, num_kv_heads], 1)
    return _Workspace(pack(num_tokens, qkv, attended, activated), *views, attended, activated)


class FusedBlock:
    """A `Block` of csrc/host/layers.cpp."""

    def __init__(self, layer: Attention, linears: list[Any], norms: list[Any], rotary: Any) -> None:
        self._name, self._rotary = layer.layer_name, rotary
        self._matrices = [
            PackedLinear(linear.weight, linear.bias, gated=index == 2)
            for index, linear in enumerate(linears)
        ]
        heads = layer.num_heads, layer.num_kv_heads, layer.head_size
        self._shape = (*heads, self._matrices[2].num_outputs)
        self._hidden_size = self._matrices[0].num_inputs
        self._struct = b"".join(matrix.struct for matrix in self._matrices)
        for norm in norms:
            self._struct += pack(
                *(norm.weight, float(norm.variance_epsilon)) if norm else (None, 0)
            )
        self._struct += pack(*heads)
        self._before = kernel("layers", "before_attention")
        self._after = kernel("layers", "after_attention")

    def as_transformers(
        self,
        hidden_states: torch.Tensor,  # [1, num_tokens, hidden_size]
        *,
        position_embeddings: tuple[torch.Tensor, torch.Tensor],
        **unused: Any,
    ) -> torch.Tensor:
        cos, sin = position_embeddings  # [1, num_tokens, head_size], each half the same
        cos, sin, hidden = cos.contiguous(), sin.contiguous(), hidden_states.contiguous()
        out, head_size = torch.empty_like(hidden), self._shape[2]
        self._run(hidden, pack(cos, sin, head_size, head_size // 2, 0, None), out, out)
        return out

    def as_vllm(
        self, positions: torch.Tensor, hidden_states: torch.Tensor, residual: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        hidden = (hidden_states if residual is None else hidden_states + residual).contiguous()
        positions, rotary = positions.contiguous(), self._rotary
        rotation = pack_rotation(rotary.cos_sin_cache, rotary.is_neox_style, positions)
        residual, out = torch.empty_like(hidden), torch.empty_like(hidden)
        self._run(hidden, rotation, residual, out)
        return out, residual

    def _run(
        self, hidden: torch.Tensor, rotation: bytes, residual: torch.Tensor, out: torch.Tensor
    ) -> None:
        space = _workspace(hidden.numel() // self._hidden_size, self._shape, hidden.dtype)
        block = self._struct + space.struct + pack(hidden)
        self._before(block + rotation)
        metadata, layer, kv_cache, slots = get_attention_context(self._name)
        if slots is not None:
            layer.impl.do_kv_cache_update(layer, space.key, space.value, kv_cache, slots)
        layer.impl.forward(
            layer, space.query, space.key, space.value, kv_cache, metadata, output=space.attended
        )
        self._after(block + pack(residual, out))
