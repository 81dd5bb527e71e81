import pytest
import torch

from tests.trees import device_for, draft_tree, each_backend, ints, path_to, random_tree, starts
from vllm_ddtree.tree import Accepted, Origin, accept, retrace

SPINE, SIDE, LOOKUP = Origin
BONUS = 5000  # in no tree
# Token 2 is both a child of the root and a grandchild, under either parent.
TREE = [(1, 0, SPINE), (2, 0, SIDE), (2, 1, SPINE), (2, 2, SIDE), (3, 4, LOOKUP)]


def lists(accepted):
    return [getattr(accepted, name).tolist() for name in Accepted.__slots__]


def run(backend, trees, budget, requests, spare_rows=0, sampled=None):
    """A request is (slot, rows, picks). With `sampled`, a pair of lists, retrace instead."""
    device = device_for(backend)
    slots, lengths, picks = zip(*requests, strict=True)
    tree = draft_tree(trees, budget, device)
    offsets = (starts(lengths, device), starts(map(len, picks), device))
    batch = (ints(slots, device), *offsets, sum(lengths) + spare_rows)
    if sampled is None:
        flat = ints([pick for each in picks for pick in each], device, torch.int64)
        return lists(accept(tree, flat, *batch, backend=backend))
    tokens = ints(sampled[0], device, torch.int64).repeat(1, 2).chunk(2, 1)[0]  # strided rows
    return lists(retrace(tree, tokens, ints(sampled[1], device), *batch, backend=backend))


@each_backend
@pytest.mark.parametrize(
    ("picks", "emitted", "path", "by_origin"),
    [
        ([9, 2, 2, 9, 3, 9], [9], [0], [0, 0, 0]),
        ([1, 2, 2, 3, 3, 9], [1, 2, 3], [0, 1, 3], [2, 0, 0]),
        ([2, 2, 2, 9, 3, 8], [2, 2, 3, 8], [0, 2, 4, 5], [0, 2, 1]),
        ([2, 2, 2, 9, 3], [2, 2, 3], [0, 2, 4], [0, 2, 0]),  # node 5 was not scored
        ([1], [1], [0], [0, 0, 0]),
        ([-1, 9, 9, 9, 9, 9, 9], [-1], [0], [0, 0, 0]),  # the missing node 6 holds -1
        ([0, 9, 9, 9, 9, 9, 9], [0], [0], [0, 0, 0]),  # and is laid out as 0
    ],
)
def test_the_walk_follows_the_picks(backend, picks, emitted, path, by_origin):
    assert run(backend, [TREE], 6, [(0, len(picks), picks)]) == [
        [emitted + [-1] * (7 - len(emitted))],
        [len(emitted)],
        path + list(range(len(path), len(picks))),
        [by_origin],
    ]


@each_backend
@pytest.mark.parametrize(("budget", "reach"), [(1, 1), (32, 1), (40, 9), (512, 200)])
def test_a_mixed_batch_and_its_retrace(backend, budget, reach):
    trees = [random_tree(budget, seed, vocab_size=9, reach=reach) for seed in range(2)]
    paths = [path_to(trees[0], budget), path_to(trees[1], budget // 2)]
    picks, emitted = [[BONUS] * (budget + 1) for _ in trees], []
    for nodes, path, row in zip(trees, paths, picks, strict=True):
        for node in path[1:]:
            row[nodes[node - 1][1]] = nodes[node - 1][0]
        emitted.append([row[node] for node in path])
    requests = [
        (0, 300, [trees[0][0][0]]),  # a prefill, whose slot holds an old tree
        (1, budget + 1, picks[1]),
        (0, 3, []),
        (-1, 2, [1, 1]),
        (0, budget + 1, picks[0]),
        (-1, 0, []),
    ]
    got = tokens, num_sampled, source_rows, by_origin = run(backend, trees, budget, requests, 4)

    expected = [requests[0][2], emitted[1], [], [], emitted[0], []]
    assert tokens == [row + [-1] * (budget + 1 - len(row)) for row in expected]
    assert num_sampled == [len(row) for row in expected]
    rows, counts = list(range(2 * budget + 311)), [[0, 0, 0] for _ in requests]
    for request, slot, root in ((1, 1, 300), (4, 0, budget + 306)):
        for depth, node in enumerate(paths[slot][1:], 1):
            rows[root + depth] = root + node
            counts[request][trees[slot][node - 1][2]] += 1
    assert (source_rows, by_origin) == (rows, counts)
    assert run(backend, trees, budget, requests, 4, (tokens, num_sampled)) == got


@each_backend
def test_a_retrace_stops_at_the_count_or_the_width(backend):
    requests, sampled = [(0, 6, [0] * 6)] * 3, ([[2, 2, 3]] * 3, [2, 0, 4])
    tokens, num_sampled, source_rows, _ = run(backend, [TREE], 5, requests, sampled=sampled)
    assert tokens == [[2, 2, -1, -1, -1, -1], [-1] * 6, [2, 2, 3, -1, -1, -1]]
    assert num_sampled == [2, 0, 3]
    assert source_rows == [0, 2, *range(2, 13), 14, 16, 15, 16, 17]
