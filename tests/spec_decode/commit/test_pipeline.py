"""When an earlier pipeline stage compacts. Whole pipelines run in tests/distributed."""

from collections import deque
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from vllm_ddtree._harness.child import in_child

pytestmark = pytest.mark.slow

EVENTS = ("scheduled_new_reqs", "finished_req_ids", "preempted_req_ids")


def compactions(event):
    """The rows moved at each of three steps, of which the first has `event`."""
    from vllm.v1.worker.gpu.input_batch import InputBatch, InputBuffers

    from vllm_ddtree.spec_decode.commit.pipeline import EarlierStage
    from vllm_ddtree.spec_decode.verify.layout import TreeLayout

    handler = SimpleNamespace(queue=deque([None, None]), main_stream=mock.Mock())
    # Tokens 5 and 6 hang under the root, and 7 under 6.
    drafts, cpu = torch.tensor([[5, 6, 7 | 2 << 32]]), torch.device("cpu")
    stage = EarlierStage(handler, drafts, "torch")
    batch = InputBatch.make_dummy(1, 4, InputBuffers(1, 4, cpu))
    batch.num_draft_tokens, batch.cu_num_logits = 3, batch.query_start_loc.clone()
    first = TreeLayout(4, 3, cpu, "torch").begin(batch, stage.trees_for(batch), [])
    first.slot_mappings = torch.arange(4)[None]
    handler.queue[-1] = SimpleNamespace(
        event=None,
        sampled_tokens=torch.tensor([[6, 7, 9, -1]]),
        num_sampled=torch.tensor([3], dtype=torch.int32),
    )
    stage.await_paths(first)
    for buffer in (drafts, first.slot_mappings, first.query_start_loc, first.idx_mapping):
        buffer.fill_(-1)  # the next step reuses it

    moved = []
    for step in range(3):
        handler.queue.popleft()
        handler.queue.append(None)
        scheduled = SimpleNamespace(**{name: step == 0 and name == event for name in EVENTS})
        due = stage.retrace_due(scheduled)
        moved.append([one.slot_mappings[0, one.accepted.source_rows[:3]].tolist() for one in due])
    return moved


def test_a_step_is_compacted_once_when_due_or_as_soon_as_pages_may_change_hands():
    quiet, *busy = in_child(lambda: [compactions(event) for event in (None, *EVENTS)])
    assert quiet == [[], [[0, 2, 3]], []]
    assert busy == [[[[0, 2, 3]], [], []]] * 3
