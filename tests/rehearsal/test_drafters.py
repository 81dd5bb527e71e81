"""Other families of drafters, and none, on the pretend GPU, at their published widths."""

from dataclasses import replace

import pytest

from tests.families.drafters import DRAFTERS
from tests.rehearsal import scenario, users
from tests.rehearsal.pretend.process import on_gpu
from tests.rehearsal.traffic import Core
from vllm_ddtree._harness.miniatures import kimi

pytestmark = pytest.mark.slow

# Name: the graphs that drafting whole trees replays. Growing has its own unless a block's holds it.
PAIRS = {"kimi-eagle3": 3, "kimi-dspark": 1, "qwen35-mtp": 3, "qwen35-dflash2": 1, "none": 1}
ALWAYS = ("kimi-eagle3",)


def arguments_for(folder, name):
    if name == "none":
        arguments = users.qwen(folder, layers=2)
        arguments.speculative_config = {"method": "ddtree"}
        return arguments
    if name.startswith("kimi"):
        arguments = users.kimi_recipe(folder, "h200", layers=3)
        sizes = replace(kimi.PUBLISHED, layers=3, tapped_layers=(0, 1, 2), draft_layers=1)
        pair = DRAFTERS[name](folder, sizes)
        arguments.language_model_only = True
    else:
        arguments = users.qwen3_5(folder)
        pair = DRAFTERS[name](folder, arguments.model)
        arguments.model = str(pair.target)
    arguments.speculative_config = {"method": "ddtree", "model": pair.stock.get("model")}
    return arguments


def rehearse(folder, name):
    from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager

    core = Core(arguments_for(folder, name), decode_cudagraph_capture_request_sizes=[1, 4, 16])
    replay, replays = CudaGraphManager.run_fullgraph, {}

    def count_and_replay(manager, *args):
        if manager is not core.runner.cudagraph_manager:
            replays[id(core.steps[-1])] = replays.get(id(core.steps[-1]), 0) + 1
        return replay(manager, *args)

    def sampled(core, day):
        core.add([4] * 14, temperature=0.7, seed=1)
        day.steps["sampled"] = core.run(2, day.budget)[1]

    CudaGraphManager.run_fullgraph = count_and_replay
    day = scenario.live(core, sampled)
    day.drafter_replays = {kind: replays.get(id(step), 0) for kind, step in day.steps.items()}
    return day


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n in ALWAYS else pytest.mark.extended) for n in PAIRS]
)
def test_it_starts_captures_and_steps_without_waiting(name, tmp_path):
    day = on_gpu(*users.H200, rehearse, tmp_path, name)
    assert day.budget == 31
    for kind in ("full", "padded", "sampled", "width 1", "width 0"):
        assert (day.steps[kind].mode, day.steps[kind].fallbacks) == ("FULL", [])
    for kind in ("full", "padded", "sampled"):
        assert set(day.steps[kind].drafts) == {31}
        assert day.drafter_replays[kind] >= PAIRS[name]
        ours = [
            kernel.rpartition(".")[2]
            for kernel, _ in day.steps[kind].launches
            if "scorer" in kernel
        ]
        assert ours == ["_recycle_kernel", "_remember_kernel", "_grow_kernel"]
    assert day.drafter_replays["width 1"] >= 1
    assert day.waits == []
    assert [kernel for kernel in day.late_compiles if kernel.startswith("vllm_ddtree")] == []
    assert day.peak_bytes <= day.reserved_bytes
