"""The fused blocks of EAGLE-3 and DFlash2, by csrc/host/drafter_layers.cpp."""

from typing import Any

import torch
from torch import Tensor, nn

from vllm_ddtree.host.block import (
    Call,
    FusedBlock,
    class_name,
    is_plain_norm,
    is_unquantized,
    pack_norm,
    parts_of,
    workspace,
)
from vllm_ddtree.host.linear import PackedLinear
from vllm_ddtree.ops.native import kernel, pack

_EAGLE3 = {
    "vllm.model_executor.models.llama_eagle3.LlamaDecoderLayer",
    "vllm.model_executor.models.qwen3_eagle3.Qwen3Eagle3DecoderLayer",
}
_DFLASH2 = "vllm.model_executor.models.qwen3_dflash2.DFlash2Qwen3DecoderLayer"


def fuse(decoder: Any) -> list[nn.Module]:
    """Replace its blocks' `forward` where we can, and return the linear layers now covered."""
    covered: list[nn.Module] = []
    blocks: Any = getattr(decoder, "layers", None)
    for block in blocks if isinstance(blocks, nn.ModuleList) else ():
        name = class_name(block)
        parts = parts_of(block) if name in (*_EAGLE3, _DFLASH2) else None
        if parts is None:
            continue
        if name == _DFLASH2:
            projections = [block.attention_conv.kernel_projection, block.mlp_conv.kernel_projection]
            if all(map(is_unquantized, projections)):
                block.forward = _ConvolvedBlock(block, *parts).forward
                covered += (*parts.linears, *projections)
        elif is_plain_norm(block.hidden_norm):
            keeps_normed = getattr(decoder.config, "norm_before_residual", False)
            block.forward = _Eagle3Block(block, keeps_normed, *parts).forward
            covered += parts.linears
    return covered


class _Eagle3Block(FusedBlock):
    def __init__(self, block: Any, keeps_normed: bool, *parts: Any) -> None:
        super().__init__(*parts)
        self._is_first, self._keeps_normed = block.layer_idx == 0, keeps_normed
        self._input_norms = pack_norm(block.input_layernorm) + pack_norm(block.hidden_norm)
        self._join = kernel("drafter_layers", "join")
        if self._is_first:
            self._struct = self.struct_with(None)

    def forward(
        self, positions: Tensor, embeds: Tensor, hidden_states: Tensor, residual: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        if not self._is_first:
            return self.as_vllm(positions, hidden_states, residual)
        positions, embeds, hidden = (x.contiguous() for x in (positions, embeds, hidden_states))
        num_tokens, size = hidden.shape
        joined = hidden.new_empty(num_tokens, 2 * size)
        self._join(self._input_norms + pack(embeds, hidden, joined, num_tokens, size))
        if self._keeps_normed:
            hidden = joined[:, size:].contiguous()
        space = workspace(num_tokens, self._shape, hidden.dtype)
        residual, out = torch.empty_like(hidden), torch.empty_like(hidden)
        before = space.struct + pack(joined) + self._rotation(positions)
        self.run(Call(space, before, space.struct + pack(hidden, residual, out)))
        return out, residual


class _ConvolvedBlock(FusedBlock):
    """A `Convolved` of csrc/host/drafter_layers.cpp, around the plain block's first half."""

    def __init__(self, block: Any, *parts: Any) -> None:
        super().__init__(*parts)
        self._struct = self.struct_with(None)
        convs = block.attention_conv, block.mlp_conv
        self._projections = [
            PackedLinear(conv.kernel_projection.weight, conv.kernel_projection.bias)
            for conv in convs
        ]
        self._convolved = b""
        for conv, norm, projection in zip(convs, self._norms[:2], self._projections, strict=True):
            self._convolved += pack_norm(norm) + projection.struct
            self._convolved += pack(conv.base_kernel, conv.taps, conv.group_size, conv.block_size)
        self._convolved += b"".join(matrix.struct for matrix in self._matrices[1:])
        self._convolve_before = kernel("drafter_layers", "convolve_before")
        self._convolve_after = kernel("drafter_layers", "convolve_after")

    def forward(
        self, positions: Tensor, hidden_states: Tensor, residual: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        stream = hidden_states.clone() if residual is None else hidden_states + residual
        stream, positions, num_tokens = stream.contiguous(), positions.contiguous(), len(stream)
        space = workspace(num_tokens, self._shape, stream.dtype)
        inner, raw = torch.empty_like(stream), torch.empty_like(stream)
        terms = stream.new_empty(num_tokens, self._projections[0].num_outputs)
        tensors = stream, inner, raw, terms, space.attended, space.activated
        convolved = self._convolved + pack(num_tokens, *tensors)
        self._convolve_before(convolved)
        self._attend(space, space.struct + pack(inner) + self._rotation(positions))
        self._convolve_after(convolved)
        return inner, stream
