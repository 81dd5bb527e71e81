"""The best tokens at each depth, from the drafter's logits."""

import torch

from vllm_ddtree.ops.backend import Backend, implementation
from vllm_ddtree.tree.candidates.ranking import best_of
from vllm_ddtree.tree.structs import Candidates, Noise


def top_candidates(
    logits: torch.Tensor,  # [N, V] of any float type; rows may be strided
    k: int,
    noise: Noise | None = None,
    *,
    token_offset: int = 0,
    token_ids: torch.Tensor | None = None,  # [V] or [N, V] int64, distinct in a row
    backend: Backend,
) -> Candidates:
    """The `k` best tokens of each row; `k` may exceed V.

    Column c is token `token_ids[..., c]` of a reduced vocabulary, or else `token_offset + c`. A
    score of NaN counts as -inf, and one of +inf as the largest float32.
    """
    if k < 1:
        raise ValueError(f"k is {k}, but at least 1 candidate is needed")
    if token_ids is not None and token_ids.shape not in (logits.shape, logits.shape[1:]):
        raise ValueError(
            f"token_ids has shape {tuple(token_ids.shape)} for {logits.shape[1]} columns of "
            "logits; give one id for each column"
        )
    if noise is not None and noise.seeds.shape != logits.shape[:1]:
        raise ValueError(
            f"noise has {noise.seeds.shape[0]} seeds for {logits.shape[0]} rows of logits; "
            "give one for each row"
        )
    if logits.stride(1) != 1:
        logits = logits.contiguous()
    return implementation(__name__, backend).top_candidates(
        logits, k, noise, token_offset, token_ids
    )


def merge_candidates(parts: Candidates) -> Candidates:
    """Merge the candidates of vocabulary shards, stacked along a leading dimension."""
    scores, tokens = (part.transpose(0, 1).flatten(1) for part in (parts.scores, parts.tokens))
    return Candidates(*best_of(scores, tokens, parts.scores.shape[2]), parts.log_total.logsumexp(0))
