"""Context lookup: a likely continuation, copied from the request's own tokens."""

import torch

from vllm_ddtree.ops.backend import Backend, implementation
from vllm_ddtree.tree.structs import Candidates, Lookup

__all__ = ["find_lookup"]


def find_lookup(
    all_token_ids: torch.Tensor,  # [S, max_model_len] int32; rows may be strided
    lengths: torch.Tensor,  # [S] int32, the root included
    idx_mapping: torch.Tensor,  # [R] int32 or int64
    temperature: torch.Tensor,  # [S] float32
    candidates: Candidates,  # R * L rows, request-major
    *,
    max_len: int,
    backend: Backend,
) -> Lookup:
    """For each request, a path of at most `max_len` tokens, and how far to trust each.

    A source is an earlier position that resembles the root: the tokens up to it are like those up
    to the root, or the tokens after it are the drafter's first choices. The best few sources vote
    on each token of the path, and the drafter's first choice stands too. A source that loses a vote
    goes on with less say, so a copy can resume after a changed name or number. One that reaches
    the root starts over, as periodic text does.
    """
    num_reqs = idx_mapping.shape[0]
    if max_len < 1:
        raise ValueError(f"max_len is {max_len}, but must be at least 1")
    if num_reqs:
        candidates.num_depths(num_reqs)
    dtypes = (all_token_ids.dtype, lengths.dtype, temperature.dtype)
    if dtypes != (torch.int32, torch.int32, torch.float32) or all_token_ids.stride(1) != 1:
        raise ValueError(
            f"token ids, lengths and temperatures are {dtypes}; "
            "give int32 with dense rows, int32 and float32"
        )
    lookup = Lookup(
        candidates.tokens.new_empty(num_reqs, max_len),
        candidates.scores.new_empty(num_reqs, max_len),
    )
    if num_reqs:
        implementation(__name__, backend).find_lookup(
            all_token_ids, lengths, idx_mapping, temperature, candidates, lookup
        )
    return lookup
