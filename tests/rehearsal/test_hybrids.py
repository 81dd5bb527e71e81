"""Hybrids on the pretend GPU: four layers of Qwen3.5-27B, and the other families' miniatures."""

import pytest

from tests.families import hybrids
from tests.rehearsal import scenario, users
from tests.rehearsal.pretend.process import on_gpu
from tests.rehearsal.traffic import Core

pytestmark = pytest.mark.slow

GRAPHS = {"decode_cudagraph_capture_request_sizes": [1, 4, 16]}
OURS = (
    "triton_verify.convolve_kernel",
    "triton_verify.score_kernel",
    "triton_commit.commit_kernel",
)


def state_bytes(runner):
    """Of one request in each recurrent layer, at the most."""
    configs = runner.get_kv_cache_layer_configs()
    states = {name: one for name, one in configs.items() if "linear_attn" in name}
    return {one.max_memory_usage_bytes(runner.vllm_config) for one in states.values()}


def crowd(core, day):
    core.add([4] * 100)
    day.steps["crowd"] = core.run(2, day.budget)[1]
    core.clear()


def rehearse(folder):
    core = Core(users.qwen3_5(folder, budget=31), **GRAPHS)
    day = scenario.live(core, crowd)
    day.model = type(core.runner.model).__module__
    day.state_bytes = state_bytes(core.runner)
    day.records = [layer.record.shape for layer in core.runner.recurrent_layers.values()]
    return day


def plain_state_bytes(folder):
    arguments = users.qwen3_5(folder, enforce_eager=True)
    arguments.speculative_config = None
    return state_bytes(Core(arguments).runner)


@pytest.fixture(scope="module")
def day(tmp_path_factory):
    return on_gpu(*users.H200, rehearse, tmp_path_factory.mktemp("hybrid"))


def count(step, kernel):
    return sum(name.endswith(kernel) for name, _ in step.launches)


def test_the_fused_cuda_model_replays_a_full_graph_at_every_width(day):
    assert day.model == "vllm.models.qwen3_5.nvidia.model"
    for kind in ("full", "padded", "width 1", "width 0"):
        assert (day.steps[kind].mode, day.steps[kind].fallbacks) == ("FULL", [])


@pytest.mark.parametrize("kind", ["full", "padded", "width 1", "ragged", "mixed", "crowd"])
def test_each_layer_verifies_and_one_launch_commits(day, kind):
    assert [count(day.steps[kind], kernel) for kernel in OURS] == [3, 3, 1]
    assert not count(day.steps[kind], "fused_gdn_decode_post_conv_mtp")


def test_a_step_without_drafts_is_plain_decoding(day):
    assert [count(day.steps["width 0"], kernel) for kernel in OURS] == [0, 0, 0]
    assert count(day.steps["width 0"], "_causal_conv1d_update_kernel") == 3


def test_no_step_waits_for_the_device_or_compiles_a_kernel_of_ours(day):
    assert day.waits == []
    assert [name for name in day.late_compiles if name.startswith("vllm_ddtree")] == []


def test_the_records_are_capped_and_a_crowd_fits_them(day):
    assert day.records == [(1024, 10240 + 2 * 48)] * 3
    assert day.steps["crowd"].rows == [10] * 100


def test_no_memory_is_set_aside_for_the_logits_of_rows_beyond_the_cap(day):
    """With it, the whole model has too few blocks on an H200 for vLLM to capture its graphs."""
    assert day.peak_bytes <= day.reserved_bytes < 32768 * 248320 * 2  # those logits alone


def test_a_request_holds_little_more_state_than_in_plain_vllm(day, tmp_path):
    (ours,), (plain,) = day.state_bytes, on_gpu(*users.H200, plain_state_bytes, tmp_path)
    assert ours <= 1.3 * plain


def beside_a_plain_decode(core, day):
    core.add([40, 3, 90])
    core.run(2, day.budget)
    core.scheduler.running[0].spec_token_ids = []
    (day.steps["beside"],) = core.run(1)


def rehearse_miniature(target, drafter):
    from vllm import AsyncEngineArgs
    from vllm.model_executor.layers.mamba.ops.scatter_states import scatter_states

    # Its warm-up takes torch's fake tensors, which the pretend GPU does not know.
    scatter_states.register_warmup = lambda **_: None
    spec = {"method": "ddtree", "model": drafter, "num_speculative_tokens": 7}
    limits = {"max_num_seqs": 8, "max_num_batched_tokens": 2048, "max_model_len": 2048}
    limits["hf_overrides"] = {"first_k_dense_replace": 3}  # Kimi's experts would fetch kernels
    core = Core(AsyncEngineArgs(target, speculative_config=spec, **limits), **GRAPHS)
    return scenario.live(core, beside_a_plain_decode)


@pytest.mark.extended
@pytest.mark.parametrize("family", ["nemotron-h", "kimi-linear", "lfm3"])
def test_the_other_families_capture_and_step_beside_their_stock_kernels(family):
    pair = hybrids.miniature(family)
    day = on_gpu(*users.H200, rehearse_miniature, str(pair.target), str(pair.drafter))
    assert {day.steps[kind].mode for kind in ("full", "padded", "width 1", "width 0")} == {"FULL"}
    for kind, stock in (("beside", "_update_kernel"), ("mixed", "_fwd_kernel")):
        assert count(day.steps[kind], OURS[0]) == 2 * count(day.steps[kind], OURS[2]) == 2
        assert count(day.steps[kind], f"_causal_conv1d{stock}") >= 2
    # vLLM's own KDA prefill reads its chunks' lengths back, under any method.
    assert [at for at in day.waits if "flash_linear_attention/ops/index.py" not in at] == []
