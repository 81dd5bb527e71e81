"""The batched tensors that pass between the tree ops. All are dense."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Self

import torch


class Origin(IntEnum):
    """Why a node was drafted."""

    SPINE = 0  # first choices all the way from the root
    SIDE = 1
    LOOKUP = 2  # off the spine, on the lookup path


@dataclass(slots=True)
class DraftTree:
    """One tree for each request slot. Node 0 is the root, and node i is column i - 1.

    Parents come before their children, and siblings hold distinct tokens.
    """

    tokens: torch.Tensor  # [S, B] int64; a suffix of -1 where the tree is smaller than B
    parents: torch.Tensor  # [S, B] int32 node numbers; 0 where there is no node
    origins: torch.Tensor  # [S, B] int8 `Origin`; 0 where there is no node

    @classmethod
    def empty(cls, num_slots: int, budget: int, device: torch.device | str) -> Self:
        shape = (num_slots, budget)
        return cls(
            torch.full(shape, -1, dtype=torch.int64, device=device),
            torch.zeros(shape, dtype=torch.int32, device=device),
            torch.zeros(shape, dtype=torch.int8, device=device),
        )

    @property
    def budget(self) -> int:
        return self.tokens.shape[1]


@dataclass(slots=True)
class Noise:
    """Scores a token as `logit_weight * logit + noise_weight * gumbel(seed, position, token)`.

    The noise is what vLLM's sampler will add to the target's logits at that position.
    """

    seeds: torch.Tensor  # [N] int64, one for each row of logits
    positions: torch.Tensor  # [N] int64
    logit_weights: torch.Tensor  # [N] float32, positive
    noise_weights: torch.Tensor  # [N] float32; 0 skips the noise
    use_fp64: bool = False  # vLLM's fp64 sampler draws from another stream


@dataclass(slots=True)
class Candidates:
    """The best tokens of each row of logits. Unusable entries come last, as (-inf, -1)."""

    scores: torch.Tensor  # [N, k] float32, best first, ties to the lower token id
    tokens: torch.Tensor  # [N, k] int64
    log_total: torch.Tensor  # [N] float32, the logsumexp of the whole row's scores

    @classmethod
    def empty(cls, num_rows: int, k: int, device: torch.device) -> Self:
        """Uninitialised buffers, for a kernel to fill."""
        return cls(
            torch.empty(num_rows, k, dtype=torch.float32, device=device),
            torch.empty(num_rows, k, dtype=torch.int64, device=device),
            torch.empty(num_rows, dtype=torch.float32, device=device),
        )


@dataclass(slots=True)
class Lookup:
    """For each request, a path copied from its context."""

    tokens: torch.Tensor  # [R, M] int64; -1 ends the path
    weights: torch.Tensor  # [R, M] float32 in [0, 1): the trust in a token, given those before it


@dataclass(slots=True)
class Accepted:
    """What a walk found."""

    tokens: torch.Tensor  # [R, B + 1] int64: the path, then the bonus, then -1
    num_sampled: torch.Tensor  # [R] int32, the bonus included
    # [T] int32. Entry root_row + d is the batch row of the accepted node of depth d. Every other
    # entry is its own index.
    source_rows: torch.Tensor
    num_by_origin: torch.Tensor  # [R, 3] int32 accepted nodes by `Origin`

    @classmethod
    def empty(cls, num_reqs: int, budget: int, num_tokens: int, device: torch.device) -> Self:
        """Uninitialised buffers, for a kernel to fill."""
        return cls(
            torch.empty(num_reqs, budget + 1, dtype=torch.int64, device=device),
            torch.empty(num_reqs, dtype=torch.int32, device=device),
            torch.empty(num_tokens, dtype=torch.int32, device=device),
            torch.empty(num_reqs, len(Origin), dtype=torch.int32, device=device),
        )
