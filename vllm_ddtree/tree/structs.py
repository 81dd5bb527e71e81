"""The batched tensors that pass between the tree ops. All are dense."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Self

import torch


class Origin(IntEnum):
    """Why a node was drafted."""

    SPINE = 0  # first choices all the way from the root
    SIDE = 1
    LOOKUP = 2  # off the spine, and owed to the context or to recycled predictions


@dataclass(slots=True)
class Edges:
    """Each request's possible nodes, as lists of siblings laid end to end.

    A list runs best first, holds distinct tokens, and ends at its first entry of token -1. An entry
    links to the list that its children come from, so children may depend on their parent, or be
    shared by many. The end mark's link is for the children of a token that the list lacks, which
    the scorer may add. What follows an end mark, up to the next list, is unspecified.

    The root's list starts at entry 0.
    """

    tokens: torch.Tensor  # [R, E] int32
    scores: torch.Tensor  # [R, E] float32 log-probabilities, at most 0; -inf at an end mark
    links: torch.Tensor  # [R, E] int32, the first entry of a list; -1 for no children
    is_conditional: bool = False  # whether a list took its parent's token into account

    @classmethod
    def empty(cls, num_reqs: int, size: int, device: torch.device) -> Self:
        """Uninitialised buffers, for a kernel to fill."""
        tokens, scores, links = (
            torch.empty(num_reqs, size, dtype=dtype, device=device)
            for dtype in (torch.int32, torch.float32, torch.int32)
        )
        return cls(tokens, scores, links)

    @property
    def tensors(self) -> tuple[torch.Tensor, ...]:
        return self.tokens, self.scores, self.links

    @property
    def size(self) -> int:
        return self.tokens.shape[1]


@dataclass(slots=True)
class DraftTree:
    """One tree for each request slot. Node 0 is the root, and node i is column i - 1.

    Parents come before their children, and siblings hold distinct tokens.
    """

    tokens: torch.Tensor  # [S, B] int64; a suffix of -1 where the tree is smaller than B
    parents: torch.Tensor  # [S, B] int32 node numbers; 0 where there is no node
    origins: torch.Tensor  # [S, B] int8 `Origin`; 0 where there is no node
    # [S, B] float32, the log-probability of each node's path: falling, and -inf where there is no
    # node. A tree that has travelled packed has none.
    scores: torch.Tensor | None = None

    @classmethod
    def empty(cls, num_slots: int, budget: int, device: torch.device | str) -> Self:
        shape = (num_slots, budget)
        return cls(
            torch.full(shape, -1, dtype=torch.int64, device=device),
            torch.zeros(shape, dtype=torch.int32, device=device),
            torch.zeros(shape, dtype=torch.int8, device=device),
            torch.full(shape, -torch.inf, dtype=torch.float32, device=device),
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

    @property
    def tensors(self) -> tuple[torch.Tensor, ...]:
        return self.scores, self.tokens, self.log_total

    def num_depths(self, num_reqs: int) -> int:
        """For rows that are request-major, one for each depth."""
        num_rows = self.scores.shape[0]
        if num_rows == 0 or num_reqs == 0 or num_rows % num_reqs:
            raise ValueError(
                f"{num_rows} rows of candidates for {num_reqs} requests; "
                "give each request one row for each depth"
            )
        return num_rows // num_reqs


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
