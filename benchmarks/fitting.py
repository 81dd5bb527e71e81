"""Maximum-likelihood fits of the proposer's constants, on the steps that a real run would take."""

from collections.abc import Callable, Sequence
from itertools import islice

import torch

from benchmarks.replay import Drafts, walk
from vllm_ddtree.tree import Candidates
from vllm_ddtree.tree.calibration import HOTTEST
from vllm_ddtree.tree.lookup.constants import COEFFICIENTS, Coefficients
from vllm_ddtree.tree.lookup.reference import steps

_BUDGET = 15
# The likelihood does not see that a weight is taken from the side branches, which a drafter
# underrates when the target is greedy. Acceptance on the training prompts peaks at this discount.
_DISCOUNT, _DISCOUNT_PER_DEGREE = 0.5, -0.3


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


def fit_lookup(answers: Sequence[Drafts]) -> Coefficients:
    """The weights under which the lookup's hits and misses are likeliest."""
    parts = []
    for drafts in answers:
        starts = torch.tensor(walk(drafts, _BUDGET, lookup=True).starts)
        fields = (drafts.coupled.scores, drafts.coupled.tokens, drafts.coupled.log_total)
        by_root = (field.unflatten(0, (len(drafts.roots), -1)) for field in fields)
        path = steps(
            drafts.tokens.int().expand(len(starts), -1),
            drafts.roots[starts],
            torch.full((len(starts),), float(drafts.temperature)),
            Candidates(*(field[starts].flatten(0, 1) for field in by_root)),
        )
        alive = torch.ones(len(starts), dtype=torch.bool)
        for step, truth in zip(islice(path, _BUDGET), drafts.truth(_BUDGET)[starts].T, strict=True):
            alive &= (step.tokens >= 0) & (truth >= 0)
            hit = step.tokens == truth
            parts.append((step.features[alive], step.probability[alive], hit[alive]))
            alive &= hit
    features, q, hits = map(torch.cat, zip(*parts, strict=True))

    def loss(coefficients: torch.Tensor) -> torch.Tensor:
        miss = ((features @ -coefficients).sigmoid() * (1 - q)).clamp(1e-6, 1 - 1e-6)
        return -torch.where(hits, 1 - miss, miss).log().mean()

    fitted = Coefficients(*_minimise(loss, len(COEFFICIENTS)).tolist())
    return fitted._replace(
        bias=fitted.bias - _DISCOUNT, temperature=fitted.temperature - _DISCOUNT_PER_DEGREE
    )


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
