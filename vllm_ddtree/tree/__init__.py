"""Building and walking draft trees. Needs torch and Triton, never vLLM.

B is the budget, L the drafter's depth, R the requests in the batch, S the request slots and T the
batch's query rows. `idx_mapping` [R] maps a request to its slot; -1 is padding. Index tensors are
dense. No launcher reads device data, so all can be captured in a CUDA graph.
"""

from vllm_ddtree.tree.builder import build_tree
from vllm_ddtree.tree.candidates import merge_candidates, top_candidates
from vllm_ddtree.tree.layout import lay_out
from vllm_ddtree.tree.structs import Accepted, Candidates, DraftTree, Lookup, Noise, Origin
from vllm_ddtree.tree.walk import accept, retrace

__all__ = [
    "Accepted",
    "Candidates",
    "DraftTree",
    "Lookup",
    "Noise",
    "Origin",
    "accept",
    "build_tree",
    "lay_out",
    "merge_candidates",
    "retrace",
    "top_candidates",
]
