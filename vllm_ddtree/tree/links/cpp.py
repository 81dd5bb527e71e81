"""Linked lists on a CPU, by csrc/host/growth.cpp."""

import torch

from vllm_ddtree.tree.native import address, bind, edge_arguments
from vllm_ddtree.tree.structs import Candidates, Edges

_link_lists = bind("growth", "link_lists", 12)


def link_lists(
    candidates: Candidates, parents: torch.Tensor | None, depth: int, out: Edges
) -> None:
    _link_lists(
        *edge_arguments(out),
        address(candidates.scores, torch.float32),
        address(candidates.tokens, torch.int64),
        address(candidates.log_total, torch.float32),
        0 if parents is None else address(parents, torch.int64),
        1 if parents is None else parents.shape[2],
        out.tokens.shape[0],
        depth,
        candidates.scores.shape[1],
    )
