"""The tree on a CPU, by csrc/host/growth.cpp."""

import torch

from vllm_ddtree.tree.native import address, bind, edge_arguments
from vllm_ddtree.tree.structs import DraftTree, Edges

_grow_tree = bind("growth", "grow_tree", 13)


def grow_tree(
    tree: DraftTree,
    edges: Edges,
    idx_mapping: torch.Tensor,
    spine_only: torch.Tensor,
    max_depth: int,
) -> None:
    idx_mapping = idx_mapping.int()
    _grow_tree(
        *edge_arguments(edges),
        address(tree.tokens, torch.int64),
        address(tree.parents, torch.int32),
        address(tree.origins, torch.int8),
        address(tree.scores, torch.float32),
        tree.budget,
        address(idx_mapping, torch.int32),
        idx_mapping.shape[0],
        address(spine_only, torch.bool),
        max_depth,
    )
