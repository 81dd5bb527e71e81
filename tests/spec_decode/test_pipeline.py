"""When an earlier pipeline stage compacts. Whole pipelines run in tests/distributed."""

from collections import deque
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tests.child import in_child

pytestmark = pytest.mark.slow

EVENTS = ("scheduled_new_reqs", "finished_req_ids", "preempted_req_ids")


def compactions(event):
    """The rows moved at each of three steps, of which the first has `event`."""
    from vllm_ddtree.spec_decode.layout import TreeLayout
    from vllm_ddtree.spec_decode.pipeline import EarlierStage

    handler = SimpleNamespace(queue=deque([None, None]), main_stream=mock.Mock())
    stage = EarlierStage(handler, TreeLayout(4, 3, torch.device("cpu"), "torch"))
    bounds = torch.tensor([0, 4], dtype=torch.int32)
    batch = SimpleNamespace(
        num_reqs=1,
        num_tokens=4,
        num_tokens_after_padding=4,
        num_draft_tokens=3,
        idx_mapping=torch.tensor([0]),
        query_start_loc=bounds,
        cu_num_logits=bounds,
        input_ids=torch.zeros(4, dtype=torch.int32),
        positions=torch.arange(10, 14),
    )
    # Tokens 5 and 6 hang under the root, and 7 under 6.
    slots = torch.arange(4)[None]
    stage.lay_out(batch, torch.tensor([[5, 6, 7 | 2 << 32]]), slots)
    handler.queue[-1] = SimpleNamespace(
        event=None,
        sampled_tokens=torch.tensor([[6, 7, 9, -1]]),
        num_sampled=torch.tensor([3], dtype=torch.int32),
    )
    stage.await_paths()
    slots.fill_(-1)  # the next step reuses this buffer

    moved = []
    for step in range(3):
        handler.queue.popleft()
        handler.queue.append(None)
        scheduled = SimpleNamespace(**{name: step == 0 and name == event for name in EVENTS})
        moved.append([])
        stage.compact_due(
            scheduled,
            lambda accepted, saved, _: moved[-1].append(
                saved[0, accepted.source_rows[:3]].tolist()
            ),
        )
    return moved


def test_a_step_is_compacted_once_when_due_or_as_soon_as_pages_may_change_hands():
    quiet, *busy = in_child(lambda: [compactions(event) for event in (None, *EVENTS)])
    assert quiet == [[], [[0, 2, 3]], []]
    assert busy == [[[[0, 2, 3]], [], []]] * 3
