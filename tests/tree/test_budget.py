"""The adaptive budget against simulated machines. No clock is read."""

import math
import random
from bisect import bisect_left
from collections import deque
from itertools import accumulate

import pytest

from vllm_ddtree.tree.budget import AdaptiveBudget, ladder

BUDGET = 63


def dense_on_h100(num_reqs, width):
    """An 8B model in bf16 at 2K context: 16 GB at 3 TB/s, or 16 GFLOP a row at 600 TFLOP/s."""
    rows = num_reqs * (width + 1)
    target = max(5.3e-3, rows * 27e-6) + num_reqs * 0.1e-3
    return 0.6e-3 + target + (max(1.1e-3, num_reqs * 16 * 5e-6) if width else 0)


def kimi_on_h200s(num_reqs, width):
    """60 layers read 24.8 MB for each expert that a row picks, at 8 x 4 TB/s."""
    rows = num_reqs * (width + 1)
    experts = 384 * (1 - (1 - 8 / 384) ** rows)
    target = 6e-3 + max(experts * 60 * 24.8e6 / 32e12, rows * 20e-6) + rows * 12e-6
    return target + (1.2e-3 + num_reqs * 20e-6 if width else 0)


def two_cpu_cores(num_reqs, width):
    rows = num_reqs * (width + 1)
    return 2e-3 + max(5e-3, rows * 0.42e-3) + (1e-3 + num_reqs * 0.8e-3 if width else 0)


class Drafter:
    """Node i is on the accepted path with a probability that falls as a power of i."""

    def __init__(self, first):
        self.chances = [first * (i + 1) ** -0.85 for i in range(BUDGET)]
        self.tokens = [1.0, *(1 + total for total in accumulate(self.chances))]

    def paths(self, draw, num_reqs, width):
        # A few requests stand for a large batch, which only makes the estimate noisier.
        return [
            [i + 1 for i in range(width) if draw.random() < self.chances[i]]
            for _ in range(min(num_reqs, 4) if width else 0)
        ]


def run(policy, cost, drafter, num_reqs, steps, seed=0):
    """Tokens a second. A result comes two steps after its choice, and times are noisy."""
    draw, in_flight, tokens, seconds = random.Random(seed), deque(), 0.0, 0.0
    for step in range(steps):
        in_flight.append(policy.choose(num_reqs))
        if len(in_flight) > 2:
            width = in_flight.popleft()
            drift = 1 + 0.2 * math.sin(step / 300)
            noise = draw.lognormvariate(0, 0.04) * (3 if draw.random() < 0.01 else 1)
            paths = drafter.paths(draw, num_reqs, width)
            policy.observe(num_reqs, width, paths, cost(num_reqs, width) * drift * noise)
            tokens += drafter.tokens[width]
            seconds += cost(num_reqs, width)
    return tokens / seconds


def best_fixed(cost, drafter, num_reqs):
    return max(drafter.tokens[width] / cost(num_reqs, width) for width in range(BUDGET + 1))


def test_the_ladder_runs_from_no_draft_to_the_budget():
    assert ladder(1) == [0, 1]
    assert ladder(31) == [0, 1, 3, 5, 7, 11, 15, 23, 31]
    assert ladder(20) == [0, 1, 3, 5, 7, 11, 15, 20]


@pytest.mark.parametrize("num_reqs", [1, 4, 16, 64, 256])
@pytest.mark.parametrize("cost", [dense_on_h100, kimi_on_h200s])
def test_it_is_within_three_percent_of_the_best_fixed_width(cost, num_reqs):
    drafter = Drafter(0.75)
    speed = run(AdaptiveBudget(BUDGET, 8192), cost, drafter, num_reqs, steps=3000)
    assert speed >= 0.97 * best_fixed(cost, drafter, num_reqs)


@pytest.mark.parametrize("cost", [dense_on_h100, two_cpu_cores])
def test_it_stops_drafting_when_that_loses_and_starts_again(cost):
    policy, useless, good = AdaptiveBudget(BUDGET, 8192), Drafter(0.0), Drafter(0.75)
    run(policy, cost, good, 1, steps=500)
    run(policy, cost, useless, 1, steps=1000)
    assert run(policy, cost, useless, 1, steps=2000) >= 0.97 / cost(1, 0)
    run(policy, cost, good, 1, steps=600)
    assert run(policy, cost, good, 1, steps=1000) >= 0.95 * best_fixed(cost, good, 1)


def test_it_narrows_under_load_and_widens_after():
    policy, drafter = AdaptiveBudget(BUDGET, 8192), Drafter(0.75)
    usual = []
    for num_reqs in (1, 16, 256, 1):
        run(policy, dense_on_h100, drafter, num_reqs, steps=500)
        usual.append(sorted(policy.choose(num_reqs) for _ in range(9))[4])
    assert usual[0] > usual[1] > usual[2] < usual[3] == usual[0]


def test_a_step_stays_within_the_token_limit():
    policy = AdaptiveBudget(BUDGET, 100)
    for num_reqs in (1, 2, 7, 12, 13, 14, 50, 51, 200) * 3:
        widths = set()
        for _ in range(60):
            widths.add(width := policy.choose(num_reqs))
            policy.observe(num_reqs, width, [list(range(1, width + 1))], 1.0)
        fitting = ladder(BUDGET)[: max(1, bisect_left(ladder(BUDGET), 100 // num_reqs))]
        assert max(widths) == fitting[-1]
