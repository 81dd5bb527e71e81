"""Bare loops over fused blocks, in place of a decoder's own Python."""

from functools import partial
from typing import Any

import torch
from torch import nn

from vllm_ddtree.host.block import FusedBlock, class_name, is_plain_norm

_LLAMA = "transformers.models.llama.modeling_llama.LlamaModel"
# They all store their context as DFlash does.
_DRAFTERS = {
    "vllm.model_executor.models.lilicorr.LiLiCorr",
    "vllm.model_executor.models.qwen3_dflash.DFlashQwen3Model",
    "vllm.model_executor.models.qwen3_dflash2.DFlash2Qwen3Model",
    "vllm.model_executor.models.qwen3_dspark.Qwen3DSparkModel",
    "vllm.model_executor.models.qwen3_dspine.DSpineQwen3Model",
    "vllm.model_executor.models.qwen3_xpress.Qwen3XPressModel",
}


def fuse(decoder: nn.Module) -> None:
    """Does nothing unless all the decoder's blocks are fused."""
    if class_name(decoder) not in (_LLAMA, *_DRAFTERS):
        return
    fused: list[Any] = [getattr(block.forward, "__self__", None) for block in decoder.layers]
    if not all(isinstance(block, FusedBlock) for block in fused):
        return
    if class_name(decoder) == _LLAMA:
        decoder.forward = partial(_decode, decoder, list(zip(decoder.layers, fused, strict=True)))
    elif is_plain_norm(decoder.hidden_norm):
        # To a drafter's layer, the context is an input like its own, under another norm.
        blocks = [(block, block.struct_with(decoder.hidden_norm)) for block in fused]
        decoder.precompute_and_store_context_kv = partial(_store_context, blocks)


def _decode(
    decoder: nn.Module,
    blocks: list[tuple[nn.Module, FusedBlock]],
    *,
    input_ids: torch.Tensor | None,
    inputs_embeds: torch.Tensor | None,
    position_ids: torch.Tensor,
    **unused: Any,
) -> tuple[torch.Tensor]:
    hidden = decoder.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
    cos, sin = (table.contiguous() for table in decoder.rotary_emb(hidden, position_ids))
    hidden = hidden.clone(memory_format=torch.contiguous_format)
    call = blocks[0][1].in_place(hidden, cos, sin)
    for block, fused in blocks:
        hooks = block._forward_hooks.values()
        if block._forward_pre_hooks or (hooks and not all(map(_is_tap, hooks))):
            hidden.copy_(block(hidden.clone(), position_embeddings=(cos, sin)))
            continue
        fused.run(call)
        for tap in hooks:
            tap(block, (), hidden.clone())
    return (decoder.norm(hidden),)


def _is_tap(hook: Any) -> bool:
    """vLLM's hook that keeps a layer's output for the drafter."""
    return getattr(hook, "__name__", None) == "_record_layer_output"


def _store_context(
    blocks: list[tuple[FusedBlock, bytes]],
    states: torch.Tensor,
    positions: torch.Tensor,
    slot_mappings: torch.Tensor | list[torch.Tensor | None] | None = None,
) -> None:
    states, positions = states.contiguous(), positions.contiguous()
    for index, (block, struct) in enumerate(blocks):
        slots = slot_mappings[index] if isinstance(slot_mappings, list | tuple) else slot_mappings
        if slots is not None:
            block.store_kv(struct, states, positions, slots)
