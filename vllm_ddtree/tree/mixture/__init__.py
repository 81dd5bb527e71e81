"""Adds the lookup's path to any edges, so that the two compete for one budget."""

from vllm_ddtree.ops.backend import Backend, implementation
from vllm_ddtree.tree.structs import Edges, Lookup


def mix_in_lookup(edges: Edges, lookup: Lookup, *, backend: Backend) -> Edges:
    """`edges`, followed by a list for each node on the path, the root included.

    The node of depth d would have had some list of `edges`, with probabilities q. Its new list has
    `w * [token is lookup.tokens[d]] + (1 - w) * q`, where `w = lookup.weights[d]`. The path's token
    links to the path's next list, and wins a tie. All others link as they did.

    A new list has room for `fan_out + 2` entries, or for 2 from `edges.depth` on.
    """
    num_reqs, length = lookup.tokens.shape
    if num_reqs != edges.tokens.shape[0] or length < 1:
        raise ValueError(
            f"{num_reqs} lookup paths of length {length} for {edges.tokens.shape[0]} requests; "
            "give each request one, with room for a token"
        )
    out = Edges.empty(
        num_reqs,
        edges.size + 2 * length + edges.fan_out * min(length, edges.depth),
        edges.tokens.device,
        fan_out=edges.fan_out + 1,
        depth=max(edges.depth, length),
        root=edges.size,
    )
    implementation(__name__, backend).mix_in_lookup(edges, lookup, out)
    return out
