"""Where a step's time goes, in any engine: plain, with a stock drafter, or with trees.

`start` and `stop` are passed to `collective_rpc`. Between them the runner's parts are wrapped, and
each waits for the device, so speeds must be measured apart. A CUDA graph is replayed whole, so a
tree that is built inside the drafter's graph counts as `draft`.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import torch

# The time between the named parts: scheduling, bookkeeping and outputs.
_OTHER = "other"


def _parts(runner: Any) -> Iterator[tuple[str, Any, str]]:
    """Each part's name, and the owner and name of a callable that belongs to it."""
    yield "target", runner, "execute_model"
    yield "target", runner.model_state, "compute_sample_logits"
    yield "sampling", runner, "sample"
    if runner.speculator is not None:
        yield "draft", runner.speculator, "propose"
    if hasattr(runner, "scorer"):
        from vllm_ddtree.spec_decode import draft_head, proposer, scorer

        yield "build", draft_head, "top_candidates"
        yield "build", runner.speculator, "_build"
        yield "build", proposer, "pack"
        yield "build", runner.layout, "write"
        yield "walk", scorer, "accept"
        yield "compaction", runner, "compactor"


class _StepTimer:
    def __init__(self, runner: Any) -> None:
        self._runner = runner
        self._part, self._since = _OTHER, time.perf_counter()
        self._step: dict[str, float] = defaultdict(float)
        self._is_decode = False
        self._totals: dict[str, float] = defaultdict(float)
        self._num_steps = 0
        self._patches = ExitStack()
        for part, owner, name in _parts(runner):
            self._replace(owner, name, self._timed(part, getattr(owner, name)))
        self._replace(runner, "execute_model", self._starting_step(runner.execute_model))

    def _replace(self, owner: Any, name: str, function: Callable[..., Any]) -> None:
        self._patches.enter_context(patch.object(owner, name, function))

    def _switch(self, part: str) -> str:
        """Charge the time so far to the current part, so a part leaves out those inside it."""
        if self._runner.device.type != "cpu":
            torch.accelerator.synchronize(self._runner.device)
        now, previous = time.perf_counter(), self._part
        self._step[previous] += now - self._since
        self._part, self._since = part, now
        return previous

    def _timed(self, part: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any, **kwargs: Any) -> Any:
            outer = self._switch(part)
            try:
                return function(*args, **kwargs)
            finally:
                self._switch(outer)

        return timed

    def _starting_step(self, execute_model: Callable[..., Any]) -> Callable[..., Any]:
        def start_step(*args: Any, **kwargs: Any) -> Any:
            self._switch(_OTHER)
            if self._is_decode:
                self._num_steps += 1
                for part, seconds in self._step.items():
                    self._totals[part] += seconds
            self._step.clear()
            output = execute_model(*args, **kwargs)
            state = self._runner.execute_model_state
            self._is_decode = state is not None and not state.input_batch.has_prefill
            return output

        return start_step

    def close(self) -> dict[str, float]:
        self._patches.close()
        return {part: seconds / self._num_steps for part, seconds in self._totals.items()}


def start(worker: Any) -> None:
    runner = worker.model_runner
    runner.step_timer = _StepTimer(runner)


def stop(worker: Any) -> dict[str, float]:
    """Seconds by part, as means over the steps that held no prefill."""
    return vars(worker.model_runner).pop("step_timer").close()
