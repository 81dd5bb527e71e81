"""The best-first tree through scored edges."""

import torch

from vllm_ddtree.ops.backend import Backend, implementation
from vllm_ddtree.tree.structs import DraftTree, Edges


def grow_tree(
    tree: DraftTree,
    edges: Edges,
    idx_mapping: torch.Tensor,  # [R] int32 or int64
    spine_only: torch.Tensor,  # [S] bool: the drafter's first choices alone
    *,
    max_depth: int,
    backend: Backend,
) -> None:
    """Write each request's B likeliest paths to its slot, best first, with their scores.

    Ties go to the shallower node, then the earlier parent, then the earlier entry of a list.
    """
    num_reqs = idx_mapping.shape[0]
    if edges.tokens.shape[0] != num_reqs:
        raise ValueError(f"edges of {edges.tokens.shape[0]} requests for {num_reqs} requests")
    if max_depth < 1:
        raise ValueError(f"max_depth is {max_depth}, but must be at least 1")
    if tree.scores is None:
        raise ValueError("the tree has no room for scores; make it with DraftTree.empty")
    if num_reqs:
        implementation(__name__, backend).grow_tree(
            tree, edges, idx_mapping, spine_only, min(max_depth, tree.budget)
        )
