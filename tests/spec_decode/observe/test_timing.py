"""The step timer, on a clock that only the test moves."""

from types import SimpleNamespace

import pytest
import torch

from vllm_ddtree.host import events
from vllm_ddtree.spec_decode.observe import timing


@pytest.fixture
def spend(monkeypatch):
    spent = []
    monkeypatch.setattr(events, "time", SimpleNamespace(perf_counter=lambda: sum(spent)))
    monkeypatch.setattr(torch, "Event", events.HostEvent)
    return spent.append


def test_a_step_that_holds_or_follows_a_prefill_is_not_timed(spend):
    timer, laps = timing.StepTimer(torch.device("cpu")), []
    for seconds, has_prefill in enumerate([True, False, False, True, False, False]):
        spend(seconds)
        laps.append(timer.end_step(has_prefill))
    assert [lap and lap.seconds for lap in laps] == [None, None, 2, None, None, 5]


def test_a_part_leaves_out_those_inside_it_and_the_runner_is_left_as_it_was(spend):
    class Runner:
        device, speculator = torch.device("cpu"), None
        model_state = SimpleNamespace(compute_sample_logits=lambda: spend(2))

        def execute_model(self):
            spend(10)

        def sample(self, hidden_states, batch):
            self.model_state.compute_sample_logits()
            spend(3)
            with timing.part("walk"):
                spend(4)

    runner = Runner()
    before, worker = dict(vars(runner.model_state)), SimpleNamespace(model_runner=runner)
    timing.start_breakdown(worker)
    for has_prefill in (False, False, True, False, False):
        spend(1)
        runner.execute_model()
        runner.sample(None, SimpleNamespace(has_prefill=has_prefill))
    assert (
        timing.stop_breakdown(worker) == [{"other": 1, "target": 12, "sampling": 3, "walk": 4}] * 2
    )
    assert (vars(runner), vars(runner.model_state)) == ({}, before)
