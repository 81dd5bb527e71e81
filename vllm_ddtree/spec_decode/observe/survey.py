"""Takes over a running engine's widths, for `tune`. Its core must be in this process."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from vllm_ddtree.spec_decode.observe.shadow import shadow
from vllm_ddtree.spec_decode.packing import unpack

# A width is held this many steps. The first also pays for the width before it, so is not timed.
_HOLD_STEPS = 4

# A tree's tokens and parents, by request and by the length of its sequence, root included.
Trees = dict[tuple[str, int], tuple[list[int], list[int]]]


class WidthCycle:
    """Stands in for the budget policy. Widths take turns, so a growing context favours none."""

    def __init__(self, widths: Sequence[int]) -> None:
        self._widths = widths
        self._steps = 0
        self._last_width: int | None = None
        # By batch size and width.
        self.seconds: dict[tuple[int, int], list[float]] = defaultdict(list)

    def __getitem__(self, num_reqs: int) -> int:
        self._steps += 1
        return self._widths[self._steps // _HOLD_STEPS % len(self._widths)]

    def observe(self, num_reqs: int, width: int, paths: Any, seconds: float | None) -> None:
        if seconds and width == self._last_width:
            self.seconds[num_reqs, width].append(seconds)
        self._last_width = width


@contextmanager
def cycling_widths(llm: Any, widths: Sequence[int]) -> Iterator[WidthCycle]:
    scheduler = llm.llm_engine.engine_core.engine_core.scheduler
    cycle = WidthCycle(widths)
    with shadow(scheduler, "budget_policy", cycle), shadow(scheduler, "dynamic_sd_lookup", cycle):
        yield cycle


@contextmanager
def recording_trees(llm: Any) -> Iterator[Trees]:
    """Draft a whole tree at each step and verify none, so that every position gets one.

    The result is filled on leaving.
    """
    trees: Trees = {}
    llm.collective_rpc(_start_recording)
    try:
        with cycling_widths(llm, [0]):
            yield trees
    finally:
        trees.update(max(llm.collective_rpc(_stop_recording), key=len))


def _start_recording(worker: Any) -> None:
    runner = worker.model_runner
    runner.recorded_trees = {}
    if not runner.is_last_pp_rank:
        return
    propose = runner.speculator.propose

    def record(batch: Any, *args: Any, **kwargs: Any) -> Any:
        packed = propose(batch, *args, **kwargs | {"num_speculative_tokens": runner.budget})
        tree = unpack(packed.cpu())
        lengths = runner.req_states.total_len.gpu[batch.idx_mapping].tolist()
        nodes = zip(tree.tokens.tolist(), tree.parents.tolist(), strict=True)
        # A prefill's last chunk replaces what its earlier ones drafted.
        keys = zip(batch.req_ids, lengths, strict=True)
        runner.recorded_trees.update(zip(keys, nodes, strict=True))
        return packed

    runner.speculator.propose = record


def _stop_recording(worker: Any) -> Trees:
    runner = worker.model_runner
    if runner.is_last_pp_rank:
        del runner.speculator.propose
    return vars(runner).pop("recorded_trees")
