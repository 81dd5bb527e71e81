"""A maximum-likelihood fit of the noise's weights, on the steps that a real run would take."""

from collections.abc import Callable, Sequence

import torch

from benchmarks.replay import Drafts, walk
from vllm_ddtree.tree.calibration import HOTTEST

_BUDGET = 15


def fit_error_scale(answers: Sequence[Drafts]) -> tuple[float, ...]:
    """`calibration.ERROR_SCALE`: the noise weights under which the picks are likeliest."""
    parts = []
    for drafts in (each for each in answers if 0 < each.temperature <= HOTTEST):
        num_depths = len(drafts.logits) // len(drafts.roots)
        starts, accepted = map(torch.tensor, walk(drafts, _BUDGET))
        # A depth counts only in the steps that reached it.
        step, depth = (torch.arange(num_depths) <= accepted[:, None]).nonzero().T
        rows = starts[step] * num_depths + depth
        picked = drafts.coupled.tokens[rows] == drafts.truth(num_depths).view(-1, 1)[rows]
        ones = torch.ones(len(rows))
        terms = torch.stack([ones, depth + ones], 1) / (1 + drafts.temperature)
        columns = (drafts.logits[rows], drafts.temperature * drafts.noise[rows], picked, terms)
        parts.append([column[picked.any(1)] for column in columns])
    logits, noise, picked, terms = map(torch.cat, zip(*parts, strict=True))

    def loss(log_scale: torch.Tensor) -> torch.Tensor:
        error = terms @ log_scale.exp()  # positive at every depth
        return -(logits + noise / error[:, None]).log_softmax(1)[picked].mean()

    return tuple(_minimise(loss, 2).exp().tolist())


def _minimise(loss: Callable[[torch.Tensor], torch.Tensor], size: int) -> torch.Tensor:
    point = torch.zeros(size, requires_grad=True)
    optimiser = torch.optim.LBFGS([point], max_iter=200, line_search_fn="strong_wolfe")

    def evaluate() -> torch.Tensor:
        optimiser.zero_grad()
        value = loss(point)
        value.backward()
        return value

    optimiser.step(evaluate)
    return point.detach()
