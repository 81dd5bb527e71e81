"""What a step tells the scheduler beyond its tokens. It rides on vLLM's own output copy."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, fields

import numpy as np
import torch
from vllm.v1.outputs import AsyncModelRunnerOutput, KVConnectorOutput, ModelRunnerOutput
from vllm.v1.worker.gpu.input_batch import InputBatch

from vllm_ddtree.tree import Accepted


@dataclass(slots=True)
class StepReport:
    num_reqs: int
    # The nodes that each request verified, if all verified as many and none was prefilling.
    width: int | None
    # From the end of the last step's walk to the end of this one's: the drafting and verifying
    # of these trees. None if either step held a prefill.
    seconds: float | None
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


class _Instant:
    """When the device gets to this point. Read only once it has."""

    def __init__(self, device: torch.device) -> None:
        self._seconds = time.perf_counter()
        self._event = None if device.type == "cpu" else torch.Event(device, enable_timing=True)
        if self._event is not None:
            self._event.record()

    def since(self, earlier: "_Instant") -> float:
        if earlier._event is None:
            return self._seconds - earlier._seconds
        return earlier._event.elapsed_time(self._event) / 1000


class PendingReport:
    """Must be made before vLLM starts its output copy, whose event then covers our copies too."""

    def __init__(
        self,
        batch: InputBatch,
        accepted: Accepted | None,
        previous: "PendingReport | None",
        fallbacks: list[str],
    ) -> None:
        self._fallbacks = fallbacks
        self._starts, self._sizes = batch.query_start_loc_np, batch.num_draft_tokens_per_req
        self._num_reqs, self._has_prefill = batch.num_reqs, batch.has_prefill
        self._copies = accepted and [
            values.to("cpu", non_blocking=True)
            for values in (accepted.source_rows, accepted.num_by_origin)
        ]
        self._end = _Instant(batch.input_ids.device)
        is_timed = previous is not None and not (previous._has_prefill or batch.has_prefill)
        self._start = previous._end if previous and is_timed else None

    def read(self, sampled: list[list[int]]) -> StepReport:
        seconds = self._end.since(self._start) if self._start else None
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
    def __init__(
        self,
        stock: AsyncModelRunnerOutput,
        pending: PendingReport,
        observe: Callable[[TreeRunnerOutput], None] | None,
    ) -> None:
        self._stock, self._pending, self._observe = stock, pending, observe

    def get_output(self) -> TreeRunnerOutput:
        stock = self._stock.get_output()
        output = TreeRunnerOutput(**{name: getattr(stock, name) for name in _STOCK_FIELDS})
        output.report = self._pending.read(stock.sampled_token_ids)
        if self._observe is not None:
            self._observe(output)
        return output

    def get_kv_connector_output(self) -> KVConnectorOutput | None:
        return self._stock.get_kv_connector_output()
