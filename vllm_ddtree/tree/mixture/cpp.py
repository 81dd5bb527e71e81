"""The mixture on a CPU, by csrc/host/growth.cpp."""

import torch

from vllm_ddtree.tree.native import address, bind, edge_arguments
from vllm_ddtree.tree.structs import Edges, Lookup

_mix_in_lookup = bind("growth", "mix_in_lookup", 17)


def mix_in_lookup(edges: Edges, lookup: Lookup, out: Edges) -> None:
    _mix_in_lookup(
        *edge_arguments(edges),
        *edge_arguments(out),
        edges.root,
        edges.fan_out,
        edges.depth,
        address(lookup.tokens, torch.int64),
        address(lookup.weights, torch.float32),
        *lookup.tokens.shape,
    )
