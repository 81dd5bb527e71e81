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
    name = class_name(block)
    if name not in _TRANSFORMERS_BLOCKS | _VLLM_BLOCKS:
        return []
    attention, mlp = block.self_attn, block.mlp
    linears: list[Any] = [getattr(attention, name, None) for name in ("qkv_proj", "o_proj")]
    linears += [getattr(mlp, name, None) for name in ("gate_up_proj", "down_proj")]
    norms = [block.input_layernorm, block.post_attention_layernorm]
    norms += [getattr(attention, name, None) for name in ("q_norm", "k_norm")]
    layer: Any = getattr(attention, "attn", None)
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


class _Call(NamedTuple):
    """A step's arguments, which blocks of one shape can share."""

    space: _Workspace
    before: bytes
    after: bytes


@lru_cache(maxsize=4)  # blocks run one at a time, and the next step's size is often the same
def _workspace(num_tokens: int, shape: tuple[int, int, int, int], dtype: torch.dtype) -> _Workspace:
    num_heads, num_kv_heads, head_size, intermediate_size = shape
    qkv = torch.empty(num_tokens, num_heads + 2 * num_kv_heads, head_size, dtype=dtype)
    attended = torch.zeros(num_tokens, num_heads, head_size, dtype=dtype)
    activated = torch.empty(num_tokens, intermediate_size, dtype=dtype)
    query, key, value = qkv.split([num_heads, num_kv_heads, num_kv_heads], 1)
    struct = pack(num_tokens, qkv, attended, activated)
    return _Workspace(struct, query, key, value, attended, activated)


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
        self._layer, self._norms = layer, norms
        self._struct = self.struct_with(norms[0])
        self._before = kernel("layers", "before_attention")
        self._after = kernel("layers", "after_attention")

    def struct_with(self, input_norm: Any) -> bytes:
        struct = b"".join(matrix.struct for matrix in self._matrices)
        for norm in (input_norm, *self._norms[1:]):
            struct += pack(*(norm.weight, float(norm.variance_epsilon)) if norm else (None, 0))
        return struct + pack(*self._shape[:3])

    def store_kv(
        self, struct: bytes, hidden: torch.Tensor, positions: torch.Tensor, slots: torch.Tensor
    ) -> None:
        """The half before attention, for its keys and values alone."""
        rotary, layer = self._rotary, self._layer
        rotation = pack_rotation(rotary.cos_sin_cache, rotary.is_neox_style, positions)
        space = _workspace(len(hidden), self._shape, hidden.dtype)
        self._before(struct + space.struct + pack(hidden) + rotation)
        layer.impl.do_kv_cache_update(layer, space.key, space.value, layer.kv_cache, slots)

    def as_transformers(
        self,
        hidden_states: torch.Tensor,  # [1, num_tokens, hidden_size]
        *,
        position_embeddings: tuple[torch.Tensor, torch.Tensor],
        **unused: Any,
    ) -> torch.Tensor:
        hidden = hidden_states.clone(memory_format=torch.contiguous_format)
        cos, sin = (table.contiguous() for table in position_embeddings)
        self.run(self.in_place(hidden, cos, sin))
        return hidden

    def as_vllm(
        self, positions: torch.Tensor, hidden_states: torch.Tensor, residual: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        hidden = (hidden_states if residual is None else hidden_states + residual).contiguous()
        positions, rotary = positions.contiguous(), self._rotary
        rotation = pack_rotation(rotary.cos_sin_cache, rotary.is_neox_style, positions)
        residual, out = torch.empty_like(hidden), torch.empty_like(hidden)
        self.run(self._call(hidden, rotation, residual, out))
        return out, residual

    def in_place(self, hidden: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> _Call:
        """`cos` and `sin` are dense [1, num_tokens, head_size], with equal halves."""
        head_size = self._shape[2]
        rotation = pack(cos, sin, head_size, head_size // 2, 0, None)
        return self._call(hidden, rotation, hidden, hidden)

    def _call(
        self, hidden: torch.Tensor, rotation: bytes, residual: torch.Tensor, out: torch.Tensor
    ) -> _Call:
        space = _workspace(hidden.numel() // self._hidden_size, self._shape, hidden.dtype)
        common = space.struct + pack(hidden)
        return _Call(space, common + rotation, common + pack(residual, out))

    def run(self, call: _Call) -> None:
        (_, query, key, value, attended, _), before, after = call
        self._before(self._struct + before)
        metadata, layer, kv_cache, slots = get_attention_context(self._name)
        if slots is not None:
            layer.impl.do_kv_cache_update(layer, key, value, kv_cache, slots)
        layer.impl.forward(layer, query, key, value, kv_cache, metadata, output=attended)
        self._after(self._struct + after)


def class_name(module: nn.Module) -> str:
    return f"{type(module).__module__}.{type(module).__name__}"
