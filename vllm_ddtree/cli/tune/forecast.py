"""Estimates every budget from the paths that one run of wide trees accepted.

Trees are best first, so a step also shows what each smaller tree would have accepted. But smaller
trees would have started their steps elsewhere, and learnt from fewer rejected nodes, so the
estimate serves only to pick the finalists.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

# The accepted nodes of one request's step, in rising order.
Path = Sequence[int]


def within_answer(paths: Iterable[Path], length: int) -> Iterator[Path]:
    """A request's steps as far as its answer goes. The prefill gave its first token."""
    left = length - 1
    for path in paths:
        if left > 0:
            yield path[: left - 1]
        left -= len(path) + 1


def acceptance(paths: Sequence[Path], budget: int) -> float:
    """Tokens a step, as `bench` counts them."""
    return 1 + sum(bisect_right(path, budget) for path in paths) / len(paths)


@dataclass(frozen=True)
class Forecast:
    acceptance: list[float]  # by budget, from 0
    step_ms: Mapping[int, float]  # at the budgets that were timed, which include both ends
    concurrency: int

    def cost(self, budget: int) -> float:
        """Milliseconds a step, on a line between the nearest timed budgets."""
        if budget in self.step_ms:
            return self.step_ms[budget]
        timed = sorted(self.step_ms)
        above = bisect_left(timed, budget)
        low, high = timed[above - 1], timed[above]
        share = (budget - low) / (high - low)
        return (1 - share) * self.step_ms[low] + share * self.step_ms[high]

    def speed(self, budget: int) -> float:
        """Tokens a second while decoding."""
        return 1000 * self.concurrency * self.acceptance[budget] / self.cost(budget)

    @property
    def ranking(self) -> list[int]:
        """Fastest first. Costs rise in steps, as kernels and graphs pad, so only timed budgets."""
        return sorted(filter(None, sorted(self.step_ms)), key=self.speed, reverse=True)

    def gain(self, budget: int) -> float:
        return self.speed(budget) / self.speed(0)
