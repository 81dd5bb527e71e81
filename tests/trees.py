"""Trees as Python lists, and the batches that carry them.

A tree is a list of (token, parent) or (token, parent, origin). Entry i is node i + 1.
"""

import itertools
import random

import pytest
import torch

from vllm_ddtree.tree import DraftTree, grow_tree, marginal_edges

BACKENDS = ["torch", "cpp", "triton"]
each_backend = pytest.mark.parametrize("backend", BACKENDS)


def device_for(backend):
    return "cuda" if backend == "triton" and torch.cuda.is_available() else "cpu"


def ints(values, device="cpu", dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=device)


def starts(lengths, device="cpu"):
    return ints([0, *itertools.accumulate(lengths)], device)


def random_tree(size, seed=0, vocab_size=1000, reach=6):
    """Each node hangs under one of the `reach` nodes before it, so 1 gives a chain."""
    rng = random.Random(seed)
    nodes = []
    while len(nodes) < size:
        token = rng.randrange(vocab_size)
        parent = max(0, len(nodes) - rng.randrange(reach))
        if all(node[:2] != (token, parent) for node in nodes):
            nodes.append((token, parent, rng.randrange(3)))
    return nodes


def draft_tree(trees, budget, device="cpu"):
    """A `DraftTree` with one of the lists in each slot."""
    tree = DraftTree.empty(len(trees), budget, device)
    for slot, nodes in enumerate(trees):
        fields = (tree.tokens, tree.parents, tree.origins)
        for field, values in zip(fields, zip(*nodes, strict=True), strict=False):
            field[slot, : len(nodes)] = torch.tensor(values)
    return tree


def nodes_of(tree, slot):
    """The list in a slot, which must be well formed."""
    fields = (tree.tokens[slot], tree.parents[slot], tree.origins[slot])
    columns = list(zip(*(field.tolist() for field in fields), strict=True))
    nodes = [node for node in columns if node[0] >= 0]
    assert columns == nodes + [(-1, 0, 0)] * (tree.budget - len(nodes))
    assert all(0 <= node[1] <= index for index, node in enumerate(nodes)), "a parent comes late"
    assert len({node[:2] for node in nodes}) == len(nodes), "two siblings share a token"
    return nodes


def path_to(nodes, node):
    """The node numbers from the root to `node`, both included."""
    path = [node]
    while path[-1]:
        path.append(nodes[path[-1] - 1][1])
    return path[::-1]


def build_tree(tree, candidates, idx_mapping, spine_only, *, max_depth, backend):
    """As DFlash's proposer does."""
    edges = marginal_edges(candidates, len(idx_mapping), backend=backend)
    grow_tree(tree, edges, idx_mapping, spine_only, max_depth=max_depth, backend=backend)


def first_choices(edges, req):
    """The lists along a request's spine, each as its tokens and their scores."""
    tokens, scores, links = (field[req].tolist() for field in edges.tensors)
    lists, start = [], 0
    while start >= 0:
        end = tokens.index(-1, start)
        lists.append((tokens[start:end], scores[start:end]))
        start = links[start]
    return lists
