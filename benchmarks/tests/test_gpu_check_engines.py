"""The end-to-end half of `make gpu-check`, on the host platform."""

import pytest
import torch

from benchmarks.gpu_check.end_to_end import Plan, Run, check, judge
from benchmarks.gpu_check.report import Report
from benchmarks.gpu_check.rig import Rig


@pytest.mark.slow
@pytest.mark.extended
def test_the_demo_pair_passes_and_an_absent_back_end_is_skipped(capsys):
    plan = Plan(
        backends=("FLASH_ATTN", None),
        compiled={"compilation_config": {"mode": 3, "backend": "eager"}},
        memory={"kv_cache_memory_bytes": 2**28},
        max_tokens=24,
    )
    report = Report()
    check(Rig(context=1, nodes=(2,), device="cpu", dtype=torch.float32), report, plan)
    assert report.finish() == 0
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines() if " | " in line]
    absent, *present = rows[2:]
    assert absent[-1].startswith("skipped")
    assert [(row[1], row[2], row[-1]) for row in present] == [
        ("eager", "5 of 5", "ok |"),
        ("compiled", "5 of 5", "ok |"),
    ]


@pytest.mark.parametrize(
    ("changes", "gap", "complaint"),
    [
        ({}, 2.0, "below plain vLLM's choice"),
        ({}, float("nan"), "below plain vLLM's choice"),
        ({"acceptance": 1.4}, 0.0, "acceptance is 1.40"),
        ({"num_off_spine": 0}, 0.0, "0 nodes off the spine"),
        ({"num_replays": 0}, 0.0, "full CUDA graph"),
    ],
)
def test_each_fault_fails_the_check(changes, gap, complaint):
    good = {"acceptance": 2.0, "num_off_spine": 3, "num_replays": 9}
    judge(Run([], [], **good), 0.125, torch.bfloat16, 1.7, wants_graphs=True)
    with pytest.raises(AssertionError, match=complaint):
        judge(Run([], [], **good | changes), gap, torch.bfloat16, 1.7, wants_graphs=True)
