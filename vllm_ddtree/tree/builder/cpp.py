"""The tree on a CPU, by csrc/host/tree.cpp."""

import torch

from vllm_ddtree.tree.native import address, bind
from vllm_ddtree.tree.structs import Candidates, DraftTree, Lookup

_build_tree = bind("tree", "build_tree", 16)


def build_tree(
    tree: DraftTree,
    candidates: Candidates,
    idx_mapping: torch.Tensor,
    spine_only: torch.Tensor,
    lookup: Lookup | None,
    max_depth: int,
) -> None:
    idx_mapping = idx_mapping.int()
    num_reqs = idx_mapping.shape[0]
    num_rows, k = candidates.scores.shape
    lookup_arguments = (0, 0, 0)
    if lookup is not None:
        lookup_arguments = (
            address(lookup.tokens, torch.int64),
            address(lookup.weights, torch.float32),
            lookup.tokens.shape[1],
        )
    _build_tree(
        address(tree.tokens, torch.int64),
        address(tree.parents, torch.int32),
        address(tree.origins, torch.int8),
        tree.budget,
        address(idx_mapping, torch.int32),
        num_reqs,
        address(candidates.scores, torch.float32),
        address(candidates.tokens, torch.int64),
        address(candidates.log_total, torch.float32),
        num_rows // num_reqs,
        k,
        address(spine_only, torch.bool),
        *lookup_arguments,
        max_depth,
    )
