"""Follows the target's picks down each request's tree."""

import torch

from vllm_ddtree.ops.backend import Backend, implementation
from vllm_ddtree.tree.structs import Accepted, DraftTree


def accept(
    tree: DraftTree,
    picks: torch.Tensor,  # [num_logits] int64: entry cu_num_logits[r] + i is the pick at node i
    idx_mapping: torch.Tensor,  # [R] int32 or int64
    query_start_loc: torch.Tensor,  # [R + 1] int32
    cu_num_logits: torch.Tensor,  # [R + 1] int32
    num_tokens: int,
    *,
    backend: Backend,
) -> Accepted:
    """From the root, move to the child that holds the pick. The first pick with none is the bonus.

    A request with n logits has only its first n - 1 nodes. With no logits it emits nothing.
    """
    return implementation(__name__, backend).walk(
        tree, picks, None, idx_mapping, query_start_loc, cu_num_logits, num_tokens
    )


def retrace(
    tree: DraftTree,
    sampled: torch.Tensor,  # [R, W] int64, rows may be strided: column d is the pick at depth d
    num_sampled: torch.Tensor,  # [R] int32
    idx_mapping: torch.Tensor,
    query_start_loc: torch.Tensor,
    cu_num_logits: torch.Tensor,
    num_tokens: int,
    *,
    backend: Backend,
) -> Accepted:
    """Repeat a walk from the tokens that it emitted, which is all an earlier pipeline stage has."""
    sampled = sampled.contiguous()
    return implementation(__name__, backend).walk(
        tree, sampled, num_sampled, idx_mapping, query_start_loc, cu_num_logits, num_tokens
    )
