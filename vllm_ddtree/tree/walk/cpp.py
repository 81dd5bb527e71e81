"""The walk on a CPU, by csrc/host/tree.cpp."""

import torch

from vllm_ddtree.tree.native import address, bind
from vllm_ddtree.tree.structs import Accepted, DraftTree

_walk = bind("tree", "walk", 16)


def walk(
    tree: DraftTree,
    picks: torch.Tensor,
    limits: torch.Tensor | None,
    idx_mapping: torch.Tensor,
    query_start_loc: torch.Tensor,
    cu_num_logits: torch.Tensor,
    num_tokens: int,
) -> Accepted:
    idx_mapping = idx_mapping.int()
    num_reqs = idx_mapping.shape[0]
    out = Accepted.empty(num_reqs, tree.budget, num_tokens, idx_mapping.device)
    _walk(
        address(tree.tokens, torch.int64),
        address(tree.parents, torch.int32),
        address(tree.origins, torch.int8),
        tree.budget,
        address(idx_mapping, torch.int32),
        num_reqs,
        address(picks, torch.int64),
        picks.shape[-1],
        0 if limits is None else address(limits, torch.int32),
        address(query_start_loc, torch.int32),
        address(cu_num_logits, torch.int32),
        num_tokens,
        out.tokens.data_ptr(),
        out.num_sampled.data_ptr(),
        out.source_rows.data_ptr(),
        out.num_by_origin.data_ptr(),
    )
    return out
