"""Edges from a drafter that gives one distribution for each depth, whatever the parent."""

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
    edges = Edges.empty(num_reqs, depth * (k + 1), candidates.scores.device, k, depth)
    implementation(__name__, backend).marginal_edges(candidates, edges)
    return edges
