"""Norms, rotary embeddings and activations on the host, with the signatures of vLLM's CUDA ops."""

from functools import cache

import torch
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding

from vllm_ddtree.host.backend import host_backend
from vllm_ddtree.ops.native import kernel, pack


def rms_norm(out: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, epsilon: float) -> None:
    """`weight` is one row, or a row for each `x[i]`."""
    size = x.shape[-1]
    if _is_native() and out.is_contiguous() and weight.is_contiguous():
        x, num_rows = x.contiguous(), x.numel() // size
        rows_per_weight = x.numel() // weight.numel()
        fields = pack(weight, float(epsilon), rows_per_weight, x, out, num_rows, size)
        kernel("layers", "rms_norm")(fields)
        return
    wide = x.float()
    normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + epsilon)
    out.copy_(normed * weight.view(-1, *[1] * (x.dim() - 2), size))


def rotary_embedding(
    positions: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor | None,
    head_size: int,
    cos_sin_cache: torch.Tensor,
    is_neox: bool,
) -> None:
    """In place."""
    positions, rotary_dim = positions.flatten().contiguous(), cos_sin_cache.shape[1]
    num_tokens = len(positions)
    for x in (query,) if key is None else (query, key):
        if _is_native() and x.is_contiguous() and num_tokens:
            shape = pack(x, num_tokens, x.numel() // (num_tokens * head_size), head_size)
            kernel("layers", "rotate")(pack_rotation(cos_sin_cache, is_neox, positions) + shape)
        else:
            args = positions, x, None, head_size, rotary_dim, cos_sin_cache, is_neox
            x.copy_(RotaryEmbedding.forward_static(*args)[0])


def pack_rotation(cos_sin_cache: torch.Tensor, is_neox: bool, positions: torch.Tensor) -> bytes:
    """A `Rotation` of csrc/host/layers.cpp."""
    num_pairs = cos_sin_cache.shape[1] // 2
    sin = cos_sin_cache[:, num_pairs:]
    return pack(cos_sin_cache, sin, sin.stride(0), num_pairs, not is_neox, positions)


def silu_and_mul(x: torch.Tensor) -> torch.Tensor:
    x, size = x.contiguous(), x.shape[-1] // 2
    out = x.new_empty((*x.shape[:-1], size))
    kernel("layers", "silu_and_mul")(pack(x, out, out.numel() // size, size))
    return out


def _is_native() -> bool:
    return not torch.compiler.is_compiling() and host_backend() == "cpp"


@cache
def register() -> None:
    """vLLM's DFlash drafter calls these two with no fallback."""
    from vllm import _custom_ops

    _custom_ops.rms_norm = rms_norm
    _custom_ops.rotary_embedding = rotary_embedding
