"""vLLM's `draft_sample_method="probabilistic"`, by csrc/host/sampled_drafts.cpp.

Calls that involve no drafter's logits go on to `sampling`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from vllm_ddtree.host import sampling
from vllm_ddtree.ops.native import kernel, pack


def gumbel_sample(original: Callable[..., Tensor], *args: Any, **options: Any) -> Tensor:
    if (
        options.get("logits_cache") is None
        or options.get("logits_cache_source") is not None  # a watermark
        or len(args) != 5
        or not (options["apply_temperature"] and options["is_drafting"])
    ):
        return sampling.gumbel_sample(original, *args, **options)
    logits, slots, temperature, seeds, positions = args
    if options.get("bias") is not None:
        logits = logits + options["bias"]
    slots, positions = slots.contiguous(), positions.contiguous()
    depths = options["logits_cache_col"]
    out = torch.empty(len(logits), dtype=torch.int64)
    kernel("sampled_drafts", "draft")(
        pack(logits, logits.stride(0), logits.shape[1])
        + pack(slots, temperature, seeds, positions, options.get("use_fp64", False))
        + _draft_logits(options["logits_cache"], options.get("logits_cache_row_mapping"))
        + pack(depths, depths.stride(0) if depths.dim() else 0, len(logits), out)
    )
    return out


def rejection_sample(
    original: Callable[..., tuple[Tensor, Tensor]], *args: Any, **options: Any
) -> tuple[Tensor, Tensor]:
    if (
        len(args) != 12
        or args[1] is None  # the drafter's logits
        or args[11] is not None  # synthetic acceptance rates
        or options.get("use_block_verification")
        or options.get("fly_window_size")
        or options.get("contexts") is not None
    ):
        return sampling.rejection_sample(original, *args, **options)
    logits, kept, drafts, cu_num_logits, positions, slots, _, _, temperature, seeds, depth, _ = args
    num_reqs = len(cu_num_logits) - 1
    vocab_size = min(logits.shape[1], kept.values.shape[2])  # the target's may be padded
    sampled = torch.empty(num_reqs, depth + 1, dtype=torch.int64)
    num_sampled = torch.empty(num_reqs, dtype=torch.int32)
    kernel("sampled_drafts", "verify")(
        pack(logits, logits.stride(0), vocab_size)
        + pack(slots, temperature, seeds, positions, options.get("use_fp64", False))
        + pack(num_reqs, drafts, cu_num_logits, sampled, depth + 1, num_sampled)
        + _draft_logits(kept.values, kept.row_mapping)
    )
    return sampled, num_sampled


def _draft_logits(values: Tensor, planes: Tensor | None) -> bytes:
    """A `DraftLogits` of csrc/host/drafter.h."""
    return pack(values, values.stride(0), values.stride(1), planes)
