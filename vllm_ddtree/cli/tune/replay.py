"""Estimates every budget from the trees recorded at every position of some answers.

Trees are best first, so the first B nodes of a wide tree are the tree of budget B, and the answer
is the same at every budget. But recorded trees are never verified, and so lack whatever an engine
learns from that. The estimate serves only to pick the finalists.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

# For each token of an answer but the last, the nodes that the tree rooted there has right.
Paths = Sequence[Sequence[int]]


def accepted_path(
    tokens: Sequence[int], parents: Sequence[int], future: Sequence[int]
) -> list[int]:
    """Node i is at index i - 1. Parents come first, so one pass finds the path, in rising order."""
    path: list[int] = []
    for node, (token, parent) in enumerate(zip(tokens, parents, strict=True), 1):
        if len(path) == len(future):
            break
        if parent == (path[-1] if path else 0) and token == future[len(path)]:
            path.append(node)
    return path


def count_steps(paths: Paths, budget: int) -> int:
    position = steps = 0
    while position < len(paths):
        position += bisect_right(paths[position], budget) + 1
        steps += 1
    return steps


def acceptance(answers: Sequence[Paths], budget: int) -> float:
    """Tokens a step, as `bench` counts them."""
    return sum(map(len, answers)) / sum(count_steps(paths, budget) for paths in answers)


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
