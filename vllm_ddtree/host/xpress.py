"""The three steps of a pass of vLLM's XPress refiner, which are small products and so use torch.

`block` is [num_reqs, block_size] tokens. Each begins with the root, which no step changes.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from vllm_ddtree.host.sampling import greedy_argmax


def mix_latents(
    original: Callable[..., None],
    block: Tensor,
    before_root: Tensor,
    from_states: Tensor,  # [num_reqs, block_size, rank]
    out: Tensor,  # [num_reqs, block_size - 1, rank]
    embedding: Tensor,
    projection: Tensor,
    mixer: Tensor,  # [to, from, rank]
    gate: Tensor,
    up: Tensor,
    down: Tensor,
    *tuning: Any,
    **more_tuning: Any,
) -> None:
    previous = torch.cat([before_root[:, None], block[:, :-1]], 1)
    latents = from_states.float() + embedding[previous].float() @ projection.float()
    mixed = (mixer[1:] * latents[:, None]).sum(2)
    rounded = mixed.to(gate.dtype).float()
    activated = silu(rounded @ gate.float()) * (rounded @ up.float())
    out.copy_(mixed + activated.to(down.dtype).float() @ down.float())


def pick_from_vocabulary(
    original: Callable[..., None],
    logits: Tensor,  # [num_reqs * (block_size - 1), vocab_size]
    bias: Tensor,
    unused_maxima: Tensor,
    unused_tokens: Tensor,
    block: Tensor,
    block_v: int = 0,
) -> None:
    block[:, 1:] = greedy_argmax(partial(torch.argmax, dim=1), logits + bias).view(len(block), -1)


def pick_from_candidates(
    original: Callable[..., None],
    logits: Tensor,  # [num_reqs, block_size - 1, num_candidates]
    bias: Tensor,
    candidates: Tensor,
    block: Tensor,
) -> None:
    scores = (logits + bias).to(logits.dtype)
    block[:, 1:] = candidates.gather(2, scores.argmax(2, keepdim=True))[..., 0]
