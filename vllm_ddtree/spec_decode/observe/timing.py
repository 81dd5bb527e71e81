"""The step timer: how long each step takes on the device and, when asked, each of its parts.

A step runs from the end of one walk to the end of the next, so it holds the drafting and the
verifying of the same trees. One that follows or holds a prefill is not timed.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch

from vllm_ddtree.spec_decode.observe.shadow import shadow

# The time between the named parts: scheduling, bookkeeping and outputs.
_OTHER = "other"
# A part's name, and the owner and the name of a method that belongs to it.
Method = tuple[str, Any, str]


class Lap(NamedTuple):
    start: torch.Event
    end: torch.Event

    @property
    def seconds(self) -> float:
        """Read it only once the device has got to the end."""
        return self.start.elapsed_time(self.end) / 1000


class StepTimer:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._start: torch.Event | None = None

    def mark(self) -> torch.Event:
        event = torch.Event(self._device, enable_timing=True)
        event.record()
        return event

    def end_step(self, has_prefill: bool) -> Lap | None:
        start, self._start = self._start, None if has_prefill else self.mark()
        lap = Lap(start, self._start) if start is not None and self._start is not None else None
        if _breakdown is not None:
            _breakdown.end_step(is_timed=lap is not None)
        return lap


class _Breakdown:
    """It waits for the device after each part, so speeds must be measured apart."""

    def __init__(self, timer: StepTimer) -> None:
        self._timer = timer
        self._part, self._since = _OTHER, timer.mark()
        self._step: dict[str, float] = defaultdict(float)
        self._is_whole = False  # the first step began before this did
        self.steps: list[dict[str, float]] = []
        self.shadows = ExitStack()

    def switch(self, name: str) -> str:
        """Charge the time so far to the current part, so a part leaves out those inside it."""
        now, previous = self._timer.mark(), self._part
        now.synchronize()
        self._step[previous] += Lap(self._since, now).seconds
        self._part, self._since = name, now
        return previous

    def end_step(self, is_timed: bool) -> None:
        self.switch(self._part)
        if is_timed and self._is_whole:
            self.steps.append(dict(self._step))
        self._step.clear()
        self._is_whole = True


_breakdown: _Breakdown | None = None


@contextmanager
def part(name: str) -> Iterator[None]:
    """Names a part of a step. A CUDA graph is replayed whole, so parts inside one do not show."""
    if (breakdown := _breakdown) is None:
        yield
        return
    outer = breakdown.switch(name)
    try:
        yield
    finally:
        breakdown.switch(outer)


def start_breakdown(worker: Any, more: Iterable[Method] = ()) -> None:
    """For `collective_rpc`, in any engine: plain, with a stock drafter, or with trees."""
    global _breakdown
    runner = worker.model_runner
    is_stock = not hasattr(runner, "timer")
    timer = StepTimer(runner.device) if is_stock else runner.timer
    _breakdown = _Breakdown(timer)
    for name, owner, method in (*_stock_phases(runner), *more):
        timed = part(name)(getattr(owner, method))
        if is_stock and method == "sample":
            timed = _ending_step(timed, timer)
        _breakdown.shadows.enter_context(shadow(owner, method, timed))


def stop_breakdown(worker: Any) -> list[dict[str, float]]:
    """Seconds by part, for each timed step. Only a pipeline's last stage has any."""
    global _breakdown
    breakdown, _breakdown = _breakdown, None
    assert breakdown is not None
    breakdown.shadows.close()
    return breakdown.steps


def _stock_phases(runner: Any) -> Iterator[Method]:
    yield "target", runner, "execute_model"
    yield "target", runner.model_state, "compute_sample_logits"
    yield "sampling", runner, "sample"
    if runner.speculator is not None:
        yield "draft", runner.speculator, "propose"


def _ending_step(sample: Callable[..., Any], timer: StepTimer) -> Callable[..., Any]:
    def sample_and_end(hidden_states: torch.Tensor, batch: Any, *args: Any) -> Any:
        result = sample(hidden_states, batch, *args)
        timer.end_step(batch.has_prefill)
        return result

    return sample_and_end
