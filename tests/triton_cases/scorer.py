"""The scorer, with a drafter and without. Other batches and widths compile nothing new."""

import torch

from vllm_ddtree.tree import Candidates, DraftTree, Edges, scorer


def steps(budget, has_drafter, use_fp64=False):
    ints, floats = torch.zeros(17, dtype=torch.int32), torch.zeros(16)
    text = torch.zeros(16, 2**18, dtype=torch.int32)
    texts = scorer.Texts(text, ints, ints, floats, floats.long(), use_fp64, 151_936)
    tree, known = DraftTree.empty(16, budget, "cpu"), (scorer.Memory.empty(16, 2**18, "cpu"), texts)
    for num_reqs, size in ((1, budget), (3, 1), (16, 16)):
        slots = torch.zeros(num_reqs, dtype=torch.int64)
        edges = Edges.empty(num_reqs, 16 * num_reqs + 1, "cpu") if has_drafter else None
        batch = scorer.load_weights("cpu"), slots, floats.bool()
        scorer.grow_scored_tree(
            tree, edges, *known, *batch, max_depth=budget, size=size, backend="triton"
        )
        found = Candidates.empty(num_reqs * size, scorer.NUM_PREDICTIONS, "cpu")
        scorer.recycle(tree, found, *known, slots, ints, backend="triton")
        yield


def launch_with_a_drafter():
    yield from steps(31, True)


def launch_largest_alone():
    yield from steps(512, False, use_fp64=True)
