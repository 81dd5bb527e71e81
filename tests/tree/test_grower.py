import heapq
import math

import numpy as np
import pytest
import torch

from tests.trees import build_tree, device_for, draft_tree, each_backend, ints, nodes_of, path_to
from vllm_ddtree.tree import Candidates, DraftTree, Origin, top_candidates

SPINE, SIDE = Origin.SPINE, Origin.SIDE


def randn(depth, vocab_size, seed=0):
    return 3 * torch.randn(depth, vocab_size, generator=torch.Generator().manual_seed(seed))


def heap_tree(logits, budget, max_depth=None):
    """The definition: pop the likeliest path, and push all its children."""
    found = top_candidates(logits, budget, backend="torch")
    edges = (found.scores - found.log_total[:, None]).clamp(max=0).tolist()
    tokens = found.tokens.tolist()
    nodes, heap = [], [(np.float32(0), 0, 0, 0, ())]
    while heap and len(nodes) <= budget:
        cost, depth, parent, _, prefix = heapq.heappop(heap)
        on_spine = prefix == tuple(row[0] for row in tokens[:depth])
        nodes.append((*prefix[-1:], parent, SPINE if on_spine else SIDE))
        children = dict(zip(tokens[depth], edges[depth], strict=True)) if depth < len(edges) else {}
        for rank, (token, edge) in enumerate(children.items()):
            if edge > -math.inf and depth < (max_depth or budget):
                entry = (cost - np.float32(edge), depth + 1, len(nodes) - 1, rank, (*prefix, token))
                heapq.heappush(heap, entry)
    return nodes[1:]


def candidates_of(logits, k, device):
    return top_candidates(logits.to(device), k, backend="torch")


def build(backend, logits, budget, max_depth=None, spine_only=False):
    device = device_for(backend)
    tree = draft_tree([[(9, 1, SIDE)] * budget], budget, device)  # stale nodes must go
    build_tree(
        tree,
        candidates_of(logits, min(budget, logits.shape[1]), device),
        ints([0], device),
        torch.tensor([spine_only], device=device),
        max_depth=max_depth or budget,
        backend=backend,
    )
    return nodes_of(tree, 0)


def depths(nodes):
    return [len(path_to(nodes, node + 1)) - 1 for node in range(len(nodes))]


@each_backend
@pytest.mark.parametrize(
    ("budget", "depth", "vocab_size", "size"),
    [(1, 7, 50, 1), (3, 7, 50, 3), (7, 7, 50, 7), (4, 1, 50, 4), (64, 7, 32, 64), (64, 1, 32, 32)],
)
def test_the_tree_is_the_likeliest_paths(backend, budget, depth, vocab_size, size):
    logits = randn(depth, vocab_size)
    nodes = build(backend, logits, budget)
    assert nodes == heap_tree(logits, budget)
    assert len(nodes) == size


@pytest.mark.parametrize(
    "backend", ["torch", "cpp", pytest.param("triton", marks=pytest.mark.slow)]
)
def test_the_largest_budget(backend):
    logits = randn(6, 600)
    assert build(backend, logits, 512) == heap_tree(logits, 512)


@pytest.mark.parametrize(
    "backend", ["torch", "cpp", pytest.param("triton", marks=pytest.mark.extended)]
)
def test_the_widest_and_the_deepest_tree(backend):
    assert build(backend, torch.zeros(2, 600), 512) == [
        (token, 0, SIDE if token else SPINE) for token in range(512)
    ]
    sure = torch.tensor([0, -math.inf]).expand(512, 2)
    assert build(backend, sure, 512) == [(0, node, SPINE) for node in range(512)]


@each_backend
def test_a_prefix_is_the_best_smaller_tree(backend):
    logits = randn(4, 40).bfloat16()
    nodes = build(backend, logits, 20)
    assert all(build(backend, logits, budget) == nodes[:budget] for budget in (2, 9))


@each_backend
def test_ties_go_to_the_shallower_node_then_the_earlier_parent(backend):
    logits = torch.tensor([[0.0, 0.0], [0.0, -math.inf], [0.0, 0.0]])  # depth 2 costs nothing
    expected = [(0, 0), (1, 0), (0, 1), (0, 2), (0, 3), (1, 3), (0, 4), (1, 4)]
    assert [node[:2] for node in build(backend, logits, 10)] == expected
    logits = randn(1, 6).round().expand(4, 6)  # paths tie with their own permutations
    assert build(backend, logits, 24) == heap_tree(logits, 24)


@each_backend
def test_a_sure_drafter_gives_a_chain(backend):
    assert build(backend, 200 * torch.eye(5), 5) == [(node, node, SPINE) for node in range(5)]


@each_backend
@pytest.mark.parametrize("bad", [math.nan, -math.inf])
def test_a_depth_with_no_usable_score_ends_the_tree(backend, bad):
    logits = randn(4, 3)
    logits[0, 1], logits[2] = bad, bad
    nodes = build(backend, logits, 12)
    assert nodes == heap_tree(logits, 12)
    assert sorted(depths(nodes)) == [1] * 2 + [2] * 6
    assert build(backend, torch.full((2, 3), bad), 4) == []


@each_backend
def test_a_score_above_the_total_cannot_put_a_child_before_its_parent(backend):
    device = device_for(backend)
    scores = torch.tensor([[-1.0, -1.0], [0.5, -9.0]], device=device)
    found = Candidates(scores, ints([[1, 2], [3, 4]], device, torch.int64), scores.new_zeros(2))
    tree, spine_only = DraftTree.empty(1, 3, device), torch.tensor([False], device=device)
    build_tree(tree, found, ints([0], device), spine_only, max_depth=3, backend=backend)
    assert nodes_of(tree, 0) == [(1, 0, SPINE), (2, 0, SIDE), (3, 1, SPINE)]


@each_backend
@pytest.mark.parametrize("max_depth", [1, 2, 5])
def test_no_node_is_deeper_than_max_depth(backend, max_depth):
    arguments = (3 * randn(8, 20), 12, max_depth)
    nodes = build(backend, *arguments)
    assert nodes == heap_tree(*arguments)
    assert max(depths(nodes)) == max_depth


@each_backend
@pytest.mark.parametrize(("budget", "max_depth", "size"), [(8, 8, 4), (3, 3, 3), (8, 2, 2)])
def test_spine_only_gives_the_first_choices_alone(backend, budget, max_depth, size):
    logits = randn(4, 20) / 10
    nodes = build(backend, logits, budget, max_depth, spine_only=True)
    assert nodes == [(logits[depth].argmax().item(), depth, SPINE) for depth in range(size)]


@each_backend
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_requests_write_their_own_slots_and_padding_none(backend, dtype):
    device, stale = device_for(backend), [(9, 0, SIDE)]
    logits = [randn(3, 20, seed) for seed in range(5)]
    tree = draft_tree([stale] * 5, 9, device)
    build_tree(
        tree,
        candidates_of(torch.cat(logits), 9, device),
        ints([3, -1, 0, 1, 2], device, dtype),
        ints([0, 1, 0, 0, 0], device, torch.bool),
        max_depth=9,
        backend=backend,
    )
    assert [nodes_of(tree, slot) for slot in range(5)] == [
        heap_tree(logits[2], 9),
        [(token, node, SPINE) for node, token in enumerate(logits[3].argmax(1).tolist())],
        heap_tree(logits[4], 9),
        heap_tree(logits[0], 9),
        stale,
    ]


def test_bad_arguments_are_named():
    found, flags = candidates_of(randn(3, 4), 2, "cpu"), torch.zeros(2, dtype=torch.bool)
    tree = DraftTree.empty(2, 513, "cpu")
    with pytest.raises(ValueError, match="3 rows of candidates for 2 requests"):
        build_tree(tree, found, ints([0, 1]), flags, max_depth=2, backend="torch")
    with pytest.raises(ValueError, match="max_depth is 0"):
        build_tree(tree, found, ints([0]), flags, max_depth=0, backend="torch")
    with pytest.raises(ValueError, match="at most 512"):
        build_tree(tree, found, ints([0]), flags, max_depth=2, backend="triton")
