"""The marginals' edges on a CPU, by csrc/host/growth.cpp."""

import torch

from vllm_ddtree.tree.native import address, bind, edge_arguments
from vllm_ddtree.tree.structs import Candidates, Edges

_marginal_edges = bind("growth", "marginal_edges", 11)


def marginal_edges(candidates: Candidates, out: Edges) -> None:
    _marginal_edges(
        *edge_arguments(out),
        address(candidates.scores, torch.float32),
        address(candidates.tokens, torch.int64),
        address(candidates.log_total, torch.float32),
        out.tokens.shape[0],
        out.depth,
        out.fan_out,
    )
