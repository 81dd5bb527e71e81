"""What a step tells the scheduler beyond its tokens. It rides on vLLM's own output copy."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING

import numpy as np
from vllm.v1.outputs import AsyncModelRunnerOutput, KVConnectorOutput, ModelRunnerOutput

from vllm_ddtree.spec_decode.observe.timing import StepTimer

if TYPE_CHECKING:
    from vllm_ddtree.spec_decode.step import TreeStep


@dataclass(slots=True)
class StepReport:
    num_reqs: int
    # The nodes that each request verified, if all verified as many and none was prefilling.
    width: int | None
    seconds: float | None  # by the step timer
    # For each request that verified a tree, the numbers of its accepted nodes.
    paths: list[list[int]]
    # For the same requests, which lead the batch, their accepted nodes by `Origin`.
    num_by_origin: list[list[int]]
    # The reason for each way in which this step fell back to a slower path.
    fallbacks: list[str] = field(default_factory=list)


@dataclass(slots=True)
class TreeRunnerOutput(ModelRunnerOutput):
    report: StepReport | None = None


_STOCK_FIELDS = [stock.name for stock in fields(ModelRunnerOutput)]


Tracer = Callable[[TreeRunnerOutput], None]


class PendingReport:
    """Must be made before vLLM starts its output copy, whose event then covers our copies too."""

    def __init__(self, step: "TreeStep", timer: StepTimer, tracer: Tracer | None) -> None:
        # It outlives the step, whose hidden states it must not keep.
        self.tracer = tracer
        self._fallbacks = step.fallbacks
        self._starts, self._sizes = step.query_start_loc_np, step.num_draft_tokens_per_req
        self._num_reqs, self._has_prefill = step.num_reqs, step.has_prefill
        self._copies = step.accepted and [
            values.to("cpu", non_blocking=True)
            for values in (step.accepted.source_rows, step.accepted.num_by_origin)
        ]
        self._lap = timer.end_step(step.has_prefill)

    def read(self, sampled: list[list[int]]) -> StepReport:
        seconds = self._lap.seconds if self._lap else None
        if not self._copies:
            no_width = None if self._has_prefill else 0
            return StepReport(self._num_reqs, no_width, seconds, [], [], self._fallbacks)
        source_rows, num_by_origin = (values.numpy() for values in self._copies)
        paths = [
            (source_rows[start + 1 : start + len(tokens)] - start).tolist()
            for start, size, tokens in zip(self._starts, self._sizes, sampled, strict=False)
            if size
        ]
        is_uniform = not self._has_prefill and np.all(self._sizes == self._sizes[0])
        width = int(self._sizes[0]) if is_uniform else None
        origins = num_by_origin[: len(paths)].tolist()
        return StepReport(self._num_reqs, width, seconds, paths, origins, self._fallbacks)


class ReportingOutput(AsyncModelRunnerOutput):
    def __init__(self, stock: AsyncModelRunnerOutput, pending: PendingReport) -> None:
        self._stock, self._pending = stock, pending

    def get_output(self) -> TreeRunnerOutput:
        stock = self._stock.get_output()
        output = TreeRunnerOutput(**{name: getattr(stock, name) for name in _STOCK_FIELDS})
        output.report = self._pending.read(stock.sampled_token_ids)
        if self._pending.tracer is not None:
            self._pending.tracer(output)
        return output

    def get_kv_connector_output(self) -> KVConnectorOutput | None:
        return self._stock.get_kv_connector_output()
