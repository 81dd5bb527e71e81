"""Picks each step's width from the step times and accepted paths of live traffic.

Two things make this cheap to learn. Trees are best first, so a step at one width also shows what
every narrower width would have accepted. And costs are only ever compared between steps that ran
moments apart, so a growing context or a noisy neighbour does not look like a bad width.
"""

import math
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Sequence
from statistics import median, median_low

# The share of time that trying one rival width may lose.
_PROBE_SHARE = 0.002
# A close rival is tried this often, in steps, once its cost is well known.
_MIN_PROBE_GAP = 40
# A probe is compared with this many steps at the usual width.
_BASELINE_STEPS = 3
# A cost is the median of this many probes.
_COST_MEMORY = 7
# A rival must be this much faster to take over.
_MARGIN = 1.005
# A width this close to the best speed has its neighbours tried.
_NEARLY = 0.88
# Acceptance is averaged over about this many steps.
_ACCEPTANCE_MEMORY = 200
# Without evidence, doubling a tree is taken to gain this share of what the last doubling did.
_DIMINISHING = 0.7
# That guess counts as much as this many tokens seen.
_GUESS_TOKENS = 48.0
# The rows of a first step, before anything is known.
_START_TOKENS = 32


def ladder(budget: int) -> list[int]:
    """The widths to choose from: 1, 2, 4, 6, 8, 12, 16, 24... rows a request, then the budget."""
    rows = [1, 2, *(base << bits for bits in range(1, budget.bit_length()) for base in (2, 3))]
    return [count - 1 for count in rows if count <= budget] + [budget]


class _Acceptance:
    """How many tokens a request gets from a step at each rung."""

    def __init__(self, widths: Sequence[int]) -> None:
        self._widths = widths
        # Over the trees that reached a rung: the tokens below it, and those that it added.
        self._below = [0.0] * len(widths)
        self._added = [0.0] * len(widths)

    def observe(self, rung: int, paths: Sequence[Sequence[int]]) -> None:
        added = [0] * len(self._widths)
        for path in paths:
            for node in path:
                added[bisect_left(self._widths, node)] += 1
        keep = 1 - 1 / _ACCEPTANCE_MEMORY
        below = len(paths)
        for index in range(1, len(self._widths)):
            self._below[index] = keep * self._below[index] + (below if index <= rung else 0)
            self._added[index] = keep * self._added[index] + added[index]
            below += added[index]

    def tokens(self) -> list[float]:
        tokens, gain_by_doubling, weight = [1.0], 0.5, 1.0
        for index in range(1, len(self._widths)):
            doublings = math.log2((self._widths[index] + 1) / (self._widths[index - 1] + 1))
            guess = gain_by_doubling * doublings
            gain = (self._added[index] + weight * guess) / (self._below[index] + weight)
            tokens.append(tokens[-1] * (1 + gain))
            gain_by_doubling, weight = gain / doublings * _DIMINISHING**doublings, _GUESS_TOKENS
        return tokens


class _Load:
    """What is known about one range of batch sizes. Costs are in units of its first rung's."""

    def __init__(self, rung: int) -> None:
        self.rung = rung
        self.costs = {rung: 1.0}
        self._samples = {rung: deque([1.0], maxlen=_COST_MEMORY)}
        self._recent: deque[tuple[int, float]] = deque(maxlen=_BASELINE_STEPS)
        self._steps = 0
        self._last_tried: dict[int, int] = {}

    def observe(self, num_reqs: int, rung: int, seconds: float) -> None:
        if rung == self.rung:
            self._recent.append((num_reqs, seconds))
        elif baseline := self._baseline(num_reqs):
            samples = self._samples.setdefault(rung, deque(maxlen=_COST_MEMORY))
            samples.append(self.costs[self.rung] * seconds / baseline)
            # Noise only ever adds time, and a shape's first run is slow.
            self.costs[rung] = median_low(samples)

    def choose(self, num_reqs: int, tokens: Sequence[float], top: int) -> int:
        self._steps += 1
        rates = {rung: tokens[rung] / cost for rung, cost in self.costs.items()}
        best = max(rates, key=rates.__getitem__)
        if rates[best] > _MARGIN * rates[self.rung]:
            self._last_tried[self.rung] = self._steps
            self.rung = best
            self._recent.clear()
        if len(self._recent) == _BASELINE_STEPS and self._baseline(num_reqs):
            for rival in self._rivals(rates, top):
                if self._is_due(rival, rates):
                    self._last_tried[rival] = self._steps
                    return rival
        return min(self.rung, top)

    def _baseline(self, num_reqs: int) -> float | None:
        alike = [seconds for size, seconds in self._recent if abs(size - num_reqs) <= size / 8]
        return median(alike) if alike else None

    def _rivals(self, rates: dict[int, float], top: int) -> list[int]:
        """The best tree, no draft, and the neighbours of every width that is nearly as good.

        Speed has more than one peak: drafting has a fixed cost, kernels work in tiles, and a wide
        step of a MoE has already read most experts.
        """
        tree = max((rung for rung in rates if rung), key=rates.__getitem__, default=1)
        rivals = {tree, 0}
        for rung, rate in rates.items():
            for beside in (rung - 1, rung + 1) if rung else ():
                if rate >= _NEARLY * rates[self.rung if beside in rates else tree]:
                    rivals.add(beside)
        return sorted(rung for rung in rivals if rung <= top and rung != self.rung)

    def _is_due(self, rival: int, rates: dict[int, float]) -> bool:
        waited = self._steps - self._last_tried.get(rival, -_MIN_PROBE_GAP)
        if rival not in rates:
            return waited > _BASELINE_STEPS
        steps_lost = (
            self.costs[rival] / self.costs[self.rung] * (1 - rates[rival] / rates[self.rung])
        )
        trust = min(1.0, len(self._samples[rival]) / 4) ** 2
        return waited > trust * max(_MIN_PROBE_GAP, steps_lost / _PROBE_SHARE) + _BASELINE_STEPS


class AdaptiveBudget:
    def __init__(self, budget: int, max_tokens: int) -> None:
        """A step of trees is kept within `max_tokens` rows."""
        self._widths = ladder(budget)
        self._max_tokens = max_tokens
        self._acceptance = _Acceptance(self._widths)
        self._loads: dict[int, _Load] = {}

    def choose(self, num_reqs: int) -> int:
        """The width of the trees that this step drafts and the next one verifies."""
        top = self._widest_rung(num_reqs, self._max_tokens)
        key = _load_key(num_reqs)
        if key not in self._loads:
            self._loads[key] = _Load(min(top, self._first_rung(num_reqs)))
        return self._widths[self._loads[key].choose(num_reqs, self._acceptance.tokens(), top)]

    def observe(
        self, num_reqs: int, width: int, paths: Sequence[Sequence[int]], seconds: float | None
    ) -> None:
        """Learn from a step in which every request verified `width` nodes.

        `paths` holds each one's accepted node numbers.
        """
        if width not in self._widths:
            return
        rung = self._widths.index(width)
        self._acceptance.observe(rung, paths)
        if seconds and (load := self._loads.get(_load_key(num_reqs))):
            load.observe(num_reqs, rung, seconds)

    def _widest_rung(self, num_reqs: int, max_tokens: float) -> int:
        return max(0, bisect_right(self._widths, max_tokens / num_reqs - 1) - 1)

    def _first_rung(self, num_reqs: int) -> int:
        """What the nearest known load uses."""
        if not self._loads:
            return self._widest_rung(num_reqs, _START_TOKENS)
        key = _load_key(num_reqs)
        nearest = min(self._loads, key=lambda known: abs(known - key))
        rung = self._loads[nearest].rung
        if abs(nearest - key) <= 2:
            return rung
        # From afar, keep about as many rows a step.
        rows = (self._widths[rung] + 1) * 2 ** (nearest / 2) if rung else _START_TOKENS
        return self._widest_rung(num_reqs, rows)


def _load_key(num_reqs: int) -> int:
    """Two ranges a doubling."""
    return round(2 * math.log2(num_reqs))
