"""The candidates of DFlash2 and its relatives, by csrc/host/selector.cpp."""

from collections.abc import Callable

import torch
from torch import Tensor

from vllm_ddtree.ops.native import kernel, pack


def top_k(
    original: Callable[..., tuple[Tensor, Tensor]], scores: Tensor, k: int
) -> tuple[Tensor, Tensor]:
    if scores.dim() != 2 or scores.stride(1) != 1 or not 0 < k <= scores.shape[1]:
        return original(scores, k)
    values = scores.new_empty(len(scores), k)
    tokens = torch.empty(len(scores), k, dtype=torch.int64)
    kernel("selector", "top_k")(pack(scores, scores.stride(0), *scores.shape, k, values, tokens))
    return values, tokens
