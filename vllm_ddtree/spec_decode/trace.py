"""A record of every tree and its accepted path, for the demo, `tune` and tests."""

from collections import deque
from dataclasses import asdict, dataclass
from typing import Any

import torch
from vllm.v1.worker.gpu.input_batch import InputBatch

from vllm_ddtree.spec_decode.packing import unpack
from vllm_ddtree.spec_decode.report import TreeRunnerOutput


@dataclass(slots=True)
class TracedStep:
    """One request in one step. Node i is at index i - 1; a step with no draft has no nodes."""

    request_id: str
    tokens: list[int]
    parents: list[int]
    origins: list[int]
    path: list[int]  # accepted node numbers
    emitted: list[int]  # before any stop condition cuts them
    seconds: float | None  # of the whole step


class Trace:
    """Reads the trees back as they are laid out, so a traced step does wait for the device."""

    def __init__(self) -> None:
        self._drafted: deque[list[torch.Tensor]] = deque()
        self._steps: list[TracedStep] = []

    def note_trees(self, batch: InputBatch, drafts: torch.Tensor) -> None:
        packed = drafts[batch.idx_mapping].cpu()
        sizes = batch.cu_num_logits_np[1:] - batch.cu_num_logits_np[:-1] - 1
        self._drafted.append([row[:size] for row, size in zip(packed, sizes, strict=True)])

    def note_output(self, output: TreeRunnerOutput) -> None:
        assert output.report is not None
        paths = iter(output.report.paths)
        requests = zip(
            output.req_ids, self._drafted.popleft(), output.sampled_token_ids, strict=True
        )
        for request_id, packed, emitted in requests:
            tree = unpack(packed[packed != -1])
            nodes = tree.tokens.tolist(), tree.parents.tolist(), tree.origins.tolist()
            path = next(paths) if len(packed) else []
            if emitted:
                step = TracedStep(request_id, *nodes, path, list(emitted), output.report.seconds)
                self._steps.append(step)

    def take(self) -> list[dict[str, Any]]:
        """The steps since the last call, as plain data that can cross processes."""
        steps, self._steps = self._steps, []
        return [asdict(step) for step in steps]
