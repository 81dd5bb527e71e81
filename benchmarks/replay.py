"""Acceptance without an engine: draft at every position of a finished answer, then walk it.

Trees are exact, so the answer is the same whatever they hold, and one answer can judge them all.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F

from examples.train_drafter.drafter import Drafter
from examples.train_drafter.target import Answer, Target
from vllm_ddtree.tree import (
    Candidates,
    DraftTree,
    grow_tree,
    marginal_edges,
    top_candidates,
)
from vllm_ddtree.tree.calibration import noise_weights

_NUM_CANDIDATES = 64


@dataclass
class Drafts:
    """What the proposer would know at each root of one answer. Rows are root-major."""

    tokens: torch.Tensor  # the prompt and the answer
    roots: torch.Tensor  # positions in `tokens`
    temperature: float
    plain: Candidates
    coupled: Candidates  # ranked with the noise
    logits: torch.Tensor  # the drafter's, for the coupled candidates
    noise: torch.Tensor  # likewise

    def truth(self, depth: int) -> torch.Tensor:
        """[roots, depth]: the tokens that follow each root, and -2 past the end."""
        padded = F.pad(self.tokens, (0, depth), value=-2)
        return padded[self.roots[:, None] + 1 + torch.arange(depth)]


class Walk(NamedTuple):
    """The verify steps of one answer."""

    starts: list[int]  # indices into `Drafts.roots`
    accepted: list[int]  # nodes, without the bonus


def noise_given(logits: torch.Tensor, picks: torch.Tensor) -> torch.Tensor:
    """Draw Gumbel noise, given that `logits + noise` is largest at `picks`.

    As a race: token t arrives at `exp(-noise) / p(t)`. The winner's time is exponential, and by
    lack of memory every other token needs its own fresh wait on top of that.
    """
    waits = -(-torch.rand_like(logits).clamp_(min=2**-25)).log1p_()
    waits.scatter_(1, picks[:, None], 0)
    winner = torch.empty(len(logits), 1).exponential_()
    return -waits.addcmul_(logits.softmax(-1), winner).clamp_(min=1e-30).log_()


@torch.no_grad()
def draft(target: Target, drafter: Drafter, answer: Answer) -> Drafts:
    count, temperature = answer.num_roots, answer.temperature
    roots = answer.prompt_len + torch.arange(count)
    with torch.autocast("cpu", enabled=target.dtype == torch.bfloat16):
        hidden = drafter(answer.tokens, answer.features.float(), roots).to(target.dtype)
    if temperature:
        theirs = (answer.final.to(target.dtype) @ target.head.T).float() / temperature
        noise = F.pad(noise_given(theirs, answer.tokens[roots + 1]), (0, 0, 0, drafter.depth))

    levels = []
    for depth in range(drafter.depth):
        logits = hidden[:, depth] @ target.head.T
        plain = coupled = top_candidates(logits, _NUM_CANDIDATES, backend="cpp")
        kept = plain.scores, torch.zeros_like(plain.scores)
        if temperature:
            a, b = noise_weights(torch.tensor([temperature]), torch.tensor([depth + 1]))
            ahead = noise[depth : depth + count]  # a position has one draw, whatever the root
            scores = logits.float().mul(a).addcmul_(ahead, b)
            coupled = top_candidates(scores, _NUM_CANDIDATES, backend="cpp")
            columns = coupled.tokens.clamp(min=0)
            kept = logits.gather(1, columns).float(), ahead.gather(1, columns)
        levels.append([*_fields(plain), *_fields(coupled), *kept])
    rows = [torch.stack(field, 1).flatten(0, 1) for field in zip(*levels, strict=True)]
    plain, coupled = Candidates(*rows[:3]), Candidates(*rows[3:6])
    return Drafts(answer.tokens, roots, temperature, plain, coupled, *rows[6:])


def _fields(candidates: Candidates) -> tuple[torch.Tensor, ...]:
    return candidates.scores, candidates.tokens, candidates.log_total


def walk(drafts: Drafts, budget: int, *, coupled: bool = True) -> Walk:
    count = len(drafts.roots)
    tree = DraftTree.empty(count, budget, "cpu")
    edges = marginal_edges(drafts.coupled if coupled else drafts.plain, count, backend="cpp")
    spine_only = torch.zeros(count, dtype=torch.bool)
    grow_tree(tree, edges, torch.arange(count), spine_only, max_depth=budget, backend="cpp")
    # Parents come first, so one pass over the nodes follows the true path from every root.
    truth = drafts.truth(budget)
    reached, depth = torch.zeros(2, count, dtype=torch.int64)
    for column in range(budget):
        wanted = truth.gather(1, depth[:, None])[:, 0]
        hit = (tree.parents[:, column] == reached) & (tree.tokens[:, column] == wanted)
        reached, depth = reached.masked_fill(hit, column + 1), depth + hit

    result, start, accepted = Walk([], []), 0, depth.tolist()
    while start < count:
        result.starts.append(start)
        result.accepted.append(accepted[start])
        start += accepted[start] + 1
    return result
