"""CPU versions of the compiled ops that vLLM's DFlash drafter calls with no fallback."""

from functools import cache

import torch
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding


def rms_norm(out: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, epsilon: float) -> None:
    if weight.dim() == 2:  # one row of weights for each x[i]
        weight = weight.view(len(weight), *[1] * (x.dim() - 2), -1)
    wide = x.float()
    normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + epsilon)
    torch.mul(normed.to(x.dtype), weight, out=out)


def rotary_embedding(
    positions: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor | None,
    head_size: int,
    cos_sin_cache: torch.Tensor,
    is_neox: bool,
) -> None:
    new_query, new_key = RotaryEmbedding.forward_static(
        positions, query, key, head_size, cos_sin_cache.shape[1], cos_sin_cache, is_neox
    )
    query.copy_(new_query)
    if key is not None:
        key.copy_(new_key)


@cache
def register() -> None:
    from vllm import _custom_ops

    _custom_ops.rms_norm = rms_norm
    _custom_ops.rotary_embedding = rotary_embedding
