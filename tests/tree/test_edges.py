"""Edges that depend on their parent, as other drafters give them, against an exhaustive search."""

import math
import random

import pytest
import torch

from tests.trees import device_for, each_backend, ints, nodes_of, path_to
from vllm_ddtree.tree import DraftTree, Edges, Origin, grow_tree

DEPTH, FAN_OUT, VOCAB = 3, 3, 6
OTHER = -1  # any token that a list lacks


def drafter(kind, seed):
    """Lists by name, as {token: (probability, the name of its children's list)}; root first."""
    rng = random.Random(seed)

    def below(name, token, is_first):
        depth = name[0] + 1
        if depth == DEPTH or (kind == "comb" and not is_first):
            return None
        return depth, token if kind == "lattice" else (*name, token)

    lists, pending = {}, [(0, "root")]
    while pending:
        if (name := pending.pop(0)) is None or name in lists:
            continue
        tokens = rng.sample(range(VOCAB), rng.randint(2, FAN_OUT))
        chances = sorted((rng.uniform(0.05, 1) / FAN_OUT for _ in tokens), reverse=True)
        entries = [*zip(tokens, chances, strict=True), (OTHER, 0.0)]
        lists[name] = {t: (p, below(name, t, t == tokens[0])) for t, p in entries}
        pending += [child for _, child in lists[name].values()]
    return lists


def edges_of(drafters, device):
    size = max(sum(map(len, lists.values())) for lists in drafters)
    rows = []
    for lists in drafters:
        starts, entries = {None: -1}, []
        for name, siblings in lists.items():
            starts[name] = len(entries)
            entries += [(token, *siblings[token]) for token in siblings]
        row = [
            (token, math.log(p) if p else -math.inf, starts[child]) for token, p, child in entries
        ]
        rows.append(row + [(5, 0.0, 0)] * (size - len(row)))  # never to be read
    fields = torch.tensor(rows, device=device).unbind(2)
    dtypes = (torch.int32, torch.float32, torch.int32)
    tensors = (field.to(dtype).contiguous() for field, dtype in zip(fields, dtypes, strict=True))
    return Edges(*tensors)


def every_path(lists):
    """{path: (probability, origin)}"""
    found = {}

    def visit(path, chance, name, on_spine):
        for rank, (token, (p, below)) in enumerate(lists.get(name, {}).items()):
            if p:
                stays = on_spine and rank == 0
                found[*path, token] = chance * p, Origin.SPINE if stays else Origin.SIDE
                visit((*path, token), chance * p, below, stays)

    visit((), 1.0, (0, "root"), True)
    return found


def grown(edges, backend, budget, spine_only=False):
    """For each request, its paths in the tree's order, their origins and their scores."""
    device, count = edges.tokens.device, len(edges.tokens)
    tree, flags = DraftTree.empty(count, budget, device), torch.full((count,), spine_only)
    tree.scores.fill_(1)
    slots = ints(range(count), device)
    grow_tree(tree, edges, slots, flags.to(device), max_depth=budget, backend=backend)
    for slot in range(count):
        nodes = nodes_of(tree, slot)
        routes = (path_to(nodes, node + 1)[1:] for node in range(len(nodes)))
        paths = [tuple(nodes[node - 1][0] for node in route) for route in routes]
        yield paths, [node[2] for node in nodes], tree.scores[slot].tolist()


def assert_best(found, everything, budget):
    paths, origins, scores = found
    best = sorted(everything, key=lambda path: -everything[path][0])[:budget]
    assert paths == best
    assert origins == [everything[path][1] for path in best]
    expected = [math.log(everything[path][0]) for path in best] + [-math.inf] * (budget - len(best))
    assert scores == pytest.approx(expected, abs=1e-5)


each_kind = pytest.mark.parametrize("kind", ["lattice", "trie", "comb"])


@each_backend
@each_kind
def test_the_tree_is_the_likeliest_paths_and_keeps_their_scores(backend, kind):
    drafters = [drafter(kind, seed) for seed in range(2)]
    found = grown(edges_of(drafters, device_for(backend)), backend, 12)
    for lists, tree in zip(drafters, found, strict=True):
        assert_best(tree, every_path(lists), 12)


@each_backend
@each_kind
def test_spine_only_follows_the_first_choices(backend, kind):
    drafters = [drafter(kind, seed) for seed in range(3)]
    edges = edges_of(drafters, device_for(backend))
    for lists, tree in zip(drafters, grown(edges, backend, 14, spine_only=True), strict=True):
        spine = {path: node for path, node in every_path(lists).items() if not node[1]}
        assert_best(tree, spine, 14)


def test_bad_arguments_are_named():
    edges, flags = edges_of([drafter("comb", 0)], "cpu"), torch.zeros(2, dtype=torch.bool)
    tree = DraftTree.empty(2, 3, "cpu")
    with pytest.raises(ValueError, match="edges of 1 requests for 2 requests"):
        grow_tree(tree, edges, ints([0, 1]), flags, max_depth=3, backend="cpp")
    tree.scores = None
    with pytest.raises(ValueError, match="no room for scores"):
        grow_tree(tree, edges, ints([0]), flags, max_depth=3, backend="cpp")
