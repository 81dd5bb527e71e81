"""Trees on a pipeline stage before the last, which hears of the accepted paths steps later."""

import copy
from collections import deque
from collections.abc import Iterator

import torch
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.pp_utils import PendingRecv, PPHandler

from vllm_ddtree.ops.backend import Backend
from vllm_ddtree.spec_decode.packing import unpack
from vllm_ddtree.spec_decode.step import TreeStep
from vllm_ddtree.tree import DraftTree, retrace


class EarlierStage:
    def __init__(self, handler: PPHandler, drafts: torch.Tensor, backend: Backend) -> None:
        """`drafts` is where vLLM puts the packed trees that the last stage sends, by slot."""
        self._handler = handler
        self._drafts = drafts
        self._backend = backend
        self._no_trees = DraftTree.empty(len(drafts), drafts.shape[1], drafts.device)
        self._waiting: deque[tuple[TreeStep, PendingRecv]] = deque()

    def trees_for(self, batch: InputBatch) -> DraftTree:
        """A copy, which outlives the step."""
        return unpack(self._drafts) if batch.num_draft_tokens else self._no_trees

    def await_paths(self, step: TreeStep) -> None:
        """Pair this step with the message that will bring its sampled tokens, if one is due."""
        message = self._handler.queue[-1]
        if step.num_draft_tokens and message is not None:
            kept = copy.copy(step)
            # Later steps reuse these buffers.
            kept.idx_mapping = step.idx_mapping.clone()
            kept.query_start_loc = step.starts.clone()
            kept.slot_mappings = step.slot_mappings[:, : step.num_tokens].clone()
            self._waiting.append((kept, message))

    def retrace_due(self, scheduled: SchedulerOutput) -> Iterator[TreeStep]:
        """The steps whose turn to be committed has come, freed requests included.

        The scheduler shares and reuses pages as soon as the last stage has answered. So a step
        that admits or drops a request first waits for all steps in flight, at the cost of a bubble.
        """
        flush = bool(
            scheduled.scheduled_new_reqs
            or scheduled.finished_req_ids
            or scheduled.preempted_req_ids
        )
        while self._waiting:
            step, message = self._waiting[0]
            if not flush and any(message is queued for queued in self._handler.queue):
                return
            self._waiting.popleft()
            self._handler.main_stream.wait_event(message.event)
            step.accepted = retrace(
                step.tree,
                message.sampled_tokens,
                message.num_sampled,
                step.idx_mapping,
                step.starts,
                step.cu_num_logits,
                step.num_tokens,
                backend=self._backend,
            )
            yield step
