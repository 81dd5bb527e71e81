"""Trees on a pipeline stage before the last, which hears of the accepted paths steps later."""

from collections import deque
from dataclasses import dataclass

import torch
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.pp_utils import PendingRecv, PPHandler

from vllm_ddtree.spec_decode.compactor import Compactor
from vllm_ddtree.spec_decode.layout import TreeLayout, query_start_loc
from vllm_ddtree.spec_decode.packing import unpack
from vllm_ddtree.tree import DraftTree, retrace


@dataclass(slots=True)
class _Step:
    """Copies of all that compaction needs, since later steps reuse the buffers."""

    tree: DraftTree
    idx_mapping: torch.Tensor
    query_start_loc: torch.Tensor
    cu_num_logits: torch.Tensor
    slot_mappings: torch.Tensor


class EarlierStage:
    def __init__(self, handler: PPHandler, layout: TreeLayout) -> None:
        self._handler = handler
        self._layout = layout
        self._current: _Step | None = None
        self._waiting: deque[tuple[_Step, PendingRecv]] = deque()

    def lay_out(self, batch: InputBatch, drafts: torch.Tensor, slot_mappings: torch.Tensor) -> None:
        """`drafts` holds the packed trees that the last stage sent, by request slot."""
        tree = unpack(drafts[batch.idx_mapping])
        idx_mapping = torch.arange(batch.num_reqs, device=drafts.device)
        self._layout.write(tree, idx_mapping, batch)
        if batch.num_draft_tokens:
            self._current = _Step(
                tree,
                idx_mapping,
                query_start_loc(batch).clone(),
                batch.cu_num_logits,
                slot_mappings[:, : batch.num_tokens].clone(),
            )

    def await_paths(self) -> None:
        """Pair this step with the message that will bring its sampled tokens, if one is due."""
        step, self._current = self._current, None
        message = self._handler.queue[-1]
        if step is not None and message is not None:
            self._waiting.append((step, message))

    def compact_due(self, scheduled: SchedulerOutput, compact: Compactor) -> None:
        """Compact the steps whose turn has come, freed requests included.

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
            accepted = retrace(
                step.tree,
                message.sampled_tokens,
                message.num_sampled,
                step.idx_mapping,
                step.query_start_loc,
                step.cu_num_logits,
                step.slot_mappings.shape[1],
                backend=self._layout.backend,
            )
            compact(accepted, step.slot_mappings, step.query_start_loc)
