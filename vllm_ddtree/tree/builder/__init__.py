"""The best-first tree over each depth's candidates."""

import torch

from vllm_ddtree.ops.backend import Backend
from vllm_ddtree.tree.dispatch import backend_module
from vllm_ddtree.tree.structs import Candidates, DraftTree, Lookup


def build_tree(
    tree: DraftTree,
    candidates: Candidates,  # R * L rows, request-major
    idx_mapping: torch.Tensor,  # [R] int32 or int64
    spine_only: torch.Tensor,  # [S] bool: the first choices alone, and no lookup
    lookup: Lookup | None = None,
    *,
    max_depth: int,
    backend: Backend,
) -> None:
    """Write each request's B likeliest paths to its slot, best first.

    An edge scores `min(0, score - log_total)`, its log-probability q. Below a node of depth d on
    the lookup path, the root included, that becomes `w * [token is lookup.tokens[d]] + (1 - w) * q`
    with `w = lookup.weights[d]`, and q = 0 past depth L or outside the candidates.

    Ties go to the shallower node, the earlier parent, the lookup's token, the earlier candidate.
    """
    num_reqs, num_rows = idx_mapping.shape[0], candidates.scores.shape[0]
    if num_reqs == 0:
        return
    if num_rows == 0 or num_rows % num_reqs:
        raise ValueError(
            f"{num_rows} rows of candidates for {num_reqs} requests; "
            "give each request one row for each depth"
        )
    if max_depth < 1:
        raise ValueError(f"max_depth is {max_depth}, but must be at least 1")
    if lookup is not None and lookup.tokens.shape[0] != num_reqs:
        raise ValueError(f"{lookup.tokens.shape[0]} lookup paths for {num_reqs} requests")
    backend_module(__name__, backend).build_tree(
        tree, candidates, idx_mapping, spine_only, lookup, min(max_depth, tree.budget)
    )
