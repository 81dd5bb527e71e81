"""Runs the likeliest configs for real, each exactly as it would be recommended."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import median

from vllm_ddtree.cli.engines import configs
from vllm_ddtree.cli.engines.configs import Config
from vllm_ddtree.cli.engines.drafter import Drafter
from vllm_ddtree.cli.engines.workload import Run
from vllm_ddtree.config import DEFAULT_BUDGET

# Over plain vLLM. Less is within the noise, and not worth the memory.
MIN_GAIN = 1.05


@dataclass(frozen=True)
class Finalist:
    budget: int
    is_fixed: bool
    draft_depth: int | None = None  # None leaves it to the user's config, or to the engine

    @property
    def name(self) -> str:
        name = f"{'fixed' if self.is_fixed else 'adaptive'} budget {self.budget}"
        return name if self.draft_depth is None else f"{name} at draft depth {self.draft_depth}"


@dataclass(frozen=True)
class Score:
    tokens_per_second: list[float]  # one a repeat, prefill included
    acceptance: float

    @classmethod
    def of(cls, runs: Sequence[Run]) -> "Score":
        return cls([run.speed for run in runs], median(run.acceptance or 1.0 for run in runs))

    @property
    def speed(self) -> float:
        return median(self.tokens_per_second)


class Finals:
    def __init__(
        self, base: Config, drafter: Drafter, measure: Callable[[str, Config | None], Score]
    ) -> None:
        self._base, self.drafter, self._measure = base, drafter, measure
        # Plain vLLM is under None.
        self.scores: dict[Finalist | None, Score] = {}

    def play(self, budgets: Sequence[int], max_budget: int) -> None:
        """The default budget plays too, so that the advice is never worse than none."""
        options = configs.options_of(self._base)
        self._speed(None)
        for budget in (*budgets, min(DEFAULT_BUDGET, max_budget)):
            is_fixed = options.get("budget_policy") == "fixed"
            self._speed(Finalist(budget, is_fixed or budget < self.drafter.least_adaptive_budget))
        if self.drafter.takes_passes and options.get("draft_depth") is None:
            self._try_depths(self.fastest)

    def _try_depths(self, start: Finalist) -> None:
        """Each pass costs the same and gains less than the last, so speed has one peak."""
        usual = min(self.drafter.depth, start.budget)
        depths = [depth for depth in self.drafter.lengths if depth <= start.budget]
        shallower = [depth for depth in reversed(depths) if depth < usual]
        for way in (shallower, [depth for depth in depths if depth > usual]):
            last = start
            for depth in way:
                finalist = replace(start, draft_depth=depth)
                if self._speed(finalist) <= self._speed(last):
                    break
                last = finalist

    def _speed(self, finalist: Finalist | None) -> float:
        if finalist not in self.scores:
            name = finalist.name if finalist else "plain"
            self.scores[finalist] = self._measure(name, self.config(finalist))
        return self.scores[finalist].speed

    def config(self, finalist: Finalist | None) -> Config | None:
        if finalist is None:
            return None
        options: Config = {"budget_policy": "fixed"} if finalist.is_fixed else {}
        if finalist.draft_depth is not None:
            options["draft_depth"] = finalist.draft_depth
        return configs.trees(self._base, finalist.budget, **options)

    @property
    def fastest(self) -> Finalist:
        return max(filter(None, self.scores), key=self.gain)

    @property
    def best(self) -> Finalist | None:
        """None if speculation does not pay."""
        return self.fastest if self.gain(self.fastest) >= MIN_GAIN else None

    def gain(self, finalist: Finalist | None) -> float:
        return self.scores[finalist].speed / self.scores[None].speed
