"""Lists that depend on their parent, and the beam that picks which parents get one."""

import math

import pytest
import torch

from tests.tree.test_edges import grown
from tests.trees import device_for, each_backend
from vllm_ddtree.tree import Candidates, conditional_edges, top_candidates
from vllm_ddtree.tree.beam import advance_beam

REQS, DEPTH, VOCAB = 2, 3, 7


def lattice(width, backend):
    """Random lists of four, and parents that lack some tokens and repeat others."""
    generator, device = torch.Generator().manual_seed(width), device_for(backend)
    logits = 2 * torch.randn(REQS * DEPTH * width, VOCAB, generator=generator)
    logits[1, 2:] = -torch.inf
    found = top_candidates(logits, 4, backend="torch")
    parents = torch.randint(-1, VOCAB, (REQS, DEPTH, width), generator=generator)
    parents[:, 0, -1] = found.tokens.view(REQS, DEPTH, width, -1)[:, 0, 0, 0]
    return Candidates(*(field.to(device) for field in found.tensors)), parents.to(device)


def paths_of(found, parents, req, depth=0, place=0):
    """{path: log probability}"""
    row, paths = (req * DEPTH + depth) * parents.shape[2] + place, {}
    scores, own = (found.scores[row] - found.log_total[row]).tolist(), parents[req, depth].tolist()
    for token, score in zip(found.tokens[row].tolist(), scores, strict=True):
        if token >= 0:
            paths[token,] = score
            if token in own and depth + 1 < DEPTH:
                below = paths_of(found, parents, req, depth + 1, own.index(token))
                paths |= {(token, *path): score + more for path, more in below.items()}
    return paths


@each_backend
@pytest.mark.parametrize("width", [1, 5])
def test_each_token_has_the_children_of_its_own_row(backend, width):
    found, parents = lattice(width, backend)
    trees = grown(conditional_edges(found, parents, backend=backend), backend, 90)
    for req, (paths, _, scores) in enumerate(trees):
        expected = paths_of(found, parents, req)
        assert dict(zip(paths, scores, strict=False)) == pytest.approx(expected, abs=1e-5)
        assert max(map(len, paths)) > 1


def test_rows_and_parents_must_agree():
    found, parents = lattice(5, "cpp")
    with pytest.raises(ValueError, match="give one row for each parent"):
        conditional_edges(found, parents[:, :2], backend="cpp")


def test_a_beam_keeps_the_spine_and_then_the_likeliest_other_tokens():
    chances = torch.tensor([[0.4, 0.35, 0.25], [0.9, 0.06, 0.04], [0.5, 0.45, 0.05]])
    tokens = torch.tensor([[1, 2, 3], [1, 4, 5], [2, 6, 7]])
    reach = torch.tensor([[0.1, 0.5, 0.4]]).log()
    beam, reach, sources = advance_beam(Candidates(chances.log(), tokens, torch.zeros(3)), reach)
    assert (beam.tolist(), sources.tolist()) == ([[1, 2, 6]], [0, 2, 2])
    assert reach[0].tolist() == pytest.approx([math.log(p) for p in (0.04, 0.2, 0.18)], abs=1e-5)
