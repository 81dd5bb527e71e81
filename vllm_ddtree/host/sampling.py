"""vLLM's samplers by csrc/host/sampling.cpp. Options that it lacks go to the `original`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from vllm_ddtree.ops.native import kernel, pack

_DRAFT_NOISE_OFFSET = 1 << 30  # vLLM keys a drafter's noise on another position


def gumbel_sample(
    original: Callable[..., Tensor],
    logits: Tensor,
    expanded_idx_mapping: Tensor,
    temperature: Tensor,
    seed: Tensor,
    pos: Tensor,
    apply_temperature: bool,
    is_drafting: bool,
    *more: Any,
    **options: Any,
) -> Tensor:
    if more or any(value is not None for name, value in options.items() if name != "use_fp64"):
        inputs = logits, expanded_idx_mapping, temperature, seed, pos
        return original(*inputs, apply_temperature, is_drafting, *more, **options)
    slots, pos = expanded_idx_mapping.contiguous(), pos.contiguous()
    noise = pack(slots, temperature, seed, pos, options.get("use_fp64", False))
    return _sample(logits, noise, apply_temperature, is_drafting * _DRAFT_NOISE_OFFSET)


def greedy_argmax(original: Callable[..., Tensor], logits: Tensor) -> Tensor:
    if logits.dim() != 2 or logits.stride(1) != 1:
        return original(logits)
    return _sample(logits, pack(None, None, None, None, 0), False, 0)


def _sample(logits: Tensor, noise: bytes, apply_temperature: bool, offset: int) -> Tensor:
    num_rows, vocab_size = logits.shape
    out = torch.empty(num_rows, dtype=torch.int64)
    rows = pack(logits, logits.stride(0), vocab_size)
    kernel("sampling", "sample")(rows + noise + pack(num_rows, apply_temperature, offset, out))
    return out


def rejection_sample(
    original: Callable[..., tuple[Tensor, Tensor]], *args: Any, **options: Any
) -> tuple[Tensor, Tensor]:
    """Stands in for greedy drafts and standard verification, which are vLLM's defaults."""
    if (
        len(args) != 12
        or args[1] is not None  # the drafter's logits
        or args[11] is not None  # synthetic acceptance rates
        or options.get("use_block_verification")
        or options.get("fly_window_size")
        or options.get("contexts") is not None
    ):
        return original(*args, **options)
    logits, _, drafts, cu_num_logits, pos, idx_mapping, _, _, temperature, seed, depth, _ = args
    num_reqs = len(cu_num_logits) - 1
    sampled = torch.empty(num_reqs, depth + 1, dtype=torch.int64)
    num_sampled = torch.empty(num_reqs, dtype=torch.int32)
    kernel("sampling", "verify")(
        pack(logits, logits.stride(0), logits.shape[1])
        + pack(idx_mapping, temperature, seed, pos, options.get("use_fp64", False))
        + pack(num_reqs, drafts, cu_num_logits, sampled, depth + 1, num_sampled)
    )
    return sampled, num_sampled


def apply_top_k_top_p(
    original: Callable[..., Tensor],
    logits: Tensor,
    k: Tensor | None,
    p: Tensor | None,
    mask_value: float = -torch.inf,
    has_topp_only_rows: bool = True,
) -> Tensor:
    if mask_value != -torch.inf or logits.stride(1) != 1:
        return original(logits, k, p, mask_value, has_topp_only_rows)
    kernel("sampling", "top_k_top_p")(pack(logits, logits.stride(0), *logits.shape, k, p))
    return logits
