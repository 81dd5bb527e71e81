"""Growing and walking draft trees. Needs torch and Triton, never vLLM.

A drafter's guesses become `Edges`. The grower takes the best paths through those, and knows no
drafter. `scorer` grows trees from the request's own text as well.

B is the budget, L the drafter's depth, R the requests in the batch, S the request slots and T the
batch's query rows. `idx_mapping` [R] maps a request to its slot; -1 is padding. Index tensors are
dense. No launcher reads device data, so all can be captured in a CUDA graph.
"""

from vllm_ddtree.tree.candidates import merge_candidates, top_candidates
from vllm_ddtree.tree.grower import grow_tree
from vllm_ddtree.tree.layout import lay_out
from vllm_ddtree.tree.links import conditional_edges, marginal_edges
from vllm_ddtree.tree.structs import (
    Accepted,
    Candidates,
    DraftTree,
    Edges,
    Noise,
    Origin,
)
from vllm_ddtree.tree.walk import accept, retrace

# The files of `csrc/host/` that the `cpp` back end of these ops loads.
LIBRARIES = ("tree_candidates", "scorer", "growth", "tree")

__all__ = [
    "LIBRARIES",
    "Accepted",
    "Candidates",
    "DraftTree",
    "Edges",
    "Noise",
    "Origin",
    "accept",
    "conditional_edges",
    "grow_tree",
    "lay_out",
    "marginal_edges",
    "merge_candidates",
    "retrace",
    "top_candidates",
]
