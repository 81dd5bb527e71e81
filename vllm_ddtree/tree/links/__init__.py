"""Edges from a drafter's candidates: each row becomes a list, linked to the lists below it."""

import torch

from vllm_ddtree.ops.backend import Backend, implementation
from vllm_ddtree.tree.structs import Candidates, Edges


def marginal_edges(
    candidates: Candidates,  # R * L rows, request-major
    num_reqs: int,
    *,
    backend: Backend,
) -> Edges:
    """One list for each depth, all of whose entries link to the next depth's.

    An edge scores `min(0, score - log_total)`. List d starts at entry `d * (k + 1)`.
    """
    depth, k = candidates.num_depths(num_reqs), candidates.scores.shape[1]
    edges = Edges.empty(num_reqs, depth * (k + 1), candidates.scores.device)
    implementation(__name__, backend).link_lists(candidates, None, depth, edges)
    return edges


def conditional_edges(
    candidates: Candidates,  # R * L * P rows
    parents: torch.Tensor,  # [R, L, P] int64
    *,
    backend: Backend,
) -> Edges:
    """P lists for each depth. Row (d + 1, p) holds the children of the token `parents[:, d, p]`.

    Row (0, 0) is the root's. A token that `parents` lacks at its depth is a leaf, and one that it
    repeats takes its first place. With the first choices as parents, the edges are a comb.
    """
    num_reqs, depth, width = parents.shape
    num_rows, k = candidates.scores.shape
    if num_rows == 0 or num_rows != parents.numel():
        raise ValueError(
            f"{num_rows} rows of candidates for parents of shape {tuple(parents.shape)}; "
            "give one row for each parent"
        )
    edges = Edges.empty(num_reqs, depth * width * (k + 1), parents.device)
    edges.is_conditional = True
    implementation(__name__, backend).link_lists(candidates, parents.contiguous(), depth, edges)
    return edges
