"""Context lookup: a likely continuation, copied from the request's own tokens."""

import torch

from vllm_ddtree.ops.backend import Backend
from vllm_ddtree.tree.lookup import reference
from vllm_ddtree.tree.structs import Candidates, Lookup

__all__ = ["find_lookup"]


def find_lookup(
    all_token_ids: torch.Tensor,  # [S, max_model_len] int32
    lengths: torch.Tensor,  # [S] int32, the root included
    idx_mapping: torch.Tensor,  # [R]
    temperature: torch.Tensor,  # [S] float32
    candidates: Candidates,  # R * L rows, request-major
    *,
    max_len: int,
    backend: Backend,
) -> Lookup:
    """One path of at most `max_len` tokens a request, with the weight that each step deserves."""
    return reference.find_lookup(all_token_ids, lengths, idx_mapping, max_len)
