"""What is refused, what is degraded, and that vLLM is left alone unless `ddtree` is asked for."""

import copy
import json
import logging
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch

from tests.engines import EngineError, ddtree, runner_of
from vllm_ddtree._harness.child import in_child
from vllm_ddtree._harness.miniatures import kimi, qwen

pytestmark = pytest.mark.slow

TABLE = (Path(__file__).parents[3] / "docs" / "support.md").read_text()
STOCK_WORKER = "vllm.v1.worker.worker_base.WorkerBase"
STOCK_SCHEDULER = "vllm.v1.core.sched.scheduler.Scheduler"
CONNECTOR = {"kv_connector": "ExampleConnector", "kv_role": "kv_both"}

# By the name that both the error and the table must hold: the speculative config's extra entries.
DRAFTING = {"prefill_context_kv_only": True, "rejection_sample_method": "synthetic"}
# The engine's arguments.
ENGINE = {
    "kv_cache_dtype": {"kv_cache_dtype": "fp8_per_token_head"},
    "decode_context_parallel_size": {"tensor_parallel_size": 4, "decode_context_parallel_size": 2},
    "enable_batch_sharded_sampling": {
        "tensor_parallel_size": 2,
        "enable_batch_sharded_sampling": True,
    },
    "watermark_config": {"watermark_config": {"algorithm": "gumbel", "key": 1}},
    "enable_trace_replay": {"enable_trace_replay": True},
    "KV connector": {"kv_transfer_config": CONNECTOR},
    "KV offloading under pipeline parallelism": {
        "kv_offloading_size": 1,
        "pipeline_parallel_size": 2,
    },
    "async_scheduling": {"async_scheduling": False, "pipeline_parallel_size": 2},
    "worker_cls": {"worker_cls": STOCK_WORKER},
    "scheduler_cls": {"scheduler_cls": STOCK_SCHEDULER},
}
# vLLM refuses these first on a CPU or for a dense model, so they are set on a finished config.
LATE = {
    "prefill_context_parallel_size": ("parallel_config", "prefill_context_parallel_size", 2),
    "enable_dbo": ("parallel_config", "enable_dbo", True),
    "enable_return_routed_experts": ("aux_output_config", "enable_return_routed_experts", True),
}


def configure(target, spec, **arguments):
    from vllm import EngineArgs

    arguments = {"dtype": "float32", "max_model_len": 512} | arguments
    return EngineArgs(str(target), speculative_config=spec, **arguments).create_engine_config()


def error_of(function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except Exception as error:
        return str(error)
    return "accepted"


def with_config(folder, to, **changes):
    shutil.copytree(folder, to)
    config = json.loads((folder / "config.json").read_text()) | changes
    (to / "config.json").write_text(json.dumps(config))
    return to


def observe(pair, experts, scratch):
    """One process tries every setting."""
    from vllm_ddtree.spec_decode.startup import families, support

    target, spec, seen, notices = pair.target, ddtree(pair.drafter, 31), {}, []
    handler = logging.Handler()
    handler.emit = lambda record: notices.append(record.getMessage())

    def stock_settings():
        dflash = {"method": "dflash", "model": str(pair.drafter), "num_speculative_tokens": 7}
        configs = [configure(target, other) for other in (None, dflash)]
        return [
            (repr(c.parallel_config.worker_cls), repr(c.scheduler_config), str(c)) for c in configs
        ]

    seen["stock before"] = stock_settings()
    support.logger.addHandler(handler)  # now that vLLM has set its logging up
    for name, value in DRAFTING.items():
        seen[name] = error_of(configure, target, spec | {name: value})
    for name, arguments in ENGINE.items():
        seen[name] = error_of(configure, target, dict(spec), **arguments)
    config = configure(target, dict(spec))
    for name, (part, field, value) in LATE.items():
        with mock.patch.object(getattr(config, part), field, value):
            seen[name] = error_of(support.check_engine, config)
    with mock.patch.dict(families._FAMILIES):
        del families._FAMILIES["DFlashSpeculatorConfig"]
        seen["known family"] = error_of(configure, target, dict(spec))
    seen["fast prefill"] = error_of(configure, target, dict(spec), kv_sharing_fast_prefill=True)
    seen["stock after"] = stock_settings()

    def degraded(target, spec, **arguments):
        notices.clear()
        spec = configure(target, spec, **arguments).speculative_config
        options = spec.speculator_config.options
        ours = [notice for notice in notices if notice.startswith("ddtree d")]
        return spec.num_speculative_tokens, options.budget_policy, options.context_lookup, ours

    default = {"method": "ddtree", "model": str(pair.drafter), "num_speculative_tokens": 31}
    seen["whole"] = degraded(target, dict(default))
    for name, changes in {
        "recurrent": {},
        "chunked": {"attention_chunk_size": 16},
        "ALiBi": {"alibi": True},
        "mask of its own": {"rswa_window": 16},
    }.items():
        with mock.patch("vllm.config.ModelConfig.is_hybrid", name == "recurrent"):
            changed = with_config(target, scratch / name, **changes)
            seen[name] = degraded(changed, dict(default))
    by_batch = {"num_speculative_tokens_per_batch_size": [(1, 4, 31), (5, 256, 3)]}
    seen["num_speculative_tokens_per_batch_size"] = degraded(target, default | by_batch)
    spec = default | {"model": str(experts.drafter)}
    seen["data-parallel"] = degraded(experts.target, spec, data_parallel_size=2)
    return seen


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    scratch = tmp_path_factory.mktemp("configs")
    return in_child(observe, qwen.miniature(), kimi.miniature(int4=False), scratch)


@pytest.mark.parametrize("name", [*DRAFTING, *ENGINE, *LATE, "known family"])
def test_a_setting_that_assumes_a_chain_is_refused_with_a_remedy(seen, name):
    assert "ddtree cannot run with" in seen[name]
    assert name in seen[name]
    assert "use a stock method" in seen[name]
    assert any(name in row and "Refused" in row for row in TABLE.splitlines())


def test_vllm_itself_refuses_fast_prefill(seen):
    assert "Fast prefill optimization for KV sharing is not compatible" in seen["fast prefill"]


@pytest.mark.parametrize("reason", ["recurrent", "chunked", "ALiBi", "mask of its own"])
def test_a_target_that_goes_by_row_is_configured_for_a_chain(seen, reason):
    assert seen["whole"] == (31, "adaptive", True, [])
    *settings, (notice,) = seen[reason]
    assert settings == [7, "fixed", False]
    assert reason in notice


@pytest.mark.parametrize("reason", ["num_speculative_tokens_per_batch_size", "data-parallel"])
def test_a_budget_that_cannot_adapt_is_fixed_with_one_notice(seen, reason):
    *settings, (notice,) = seen[reason]
    assert settings == [31, "fixed", True]
    assert reason in notice


def test_other_methods_are_configured_as_if_ddtree_had_never_run(seen, plain):
    assert seen["stock after"] == seen["stock before"]
    assert "Tree" not in str(seen["stock after"])

    def classes(llm):
        runner = runner_of(llm)
        layers = runner.compilation_config.static_forward_context.values()
        parts = [runner, runner.sampler, llm.llm_engine.engine_core.engine_core.scheduler]
        return {type(part).__module__ for part in parts + [layer.impl for layer in layers]}

    assert not [module for module in plain.call(classes) if "vllm_ddtree.spec_decode" in module]


def test_another_release_of_vllm_gets_a_notice_and_no_ddtree():
    def try_both(pair):
        import vllm

        vllm.__version__ = "0.36.1"
        with mock.patch.object(logging.getLogger("vllm.vllm_ddtree.plugin"), "handle") as handle:
            errors = [error_of(configure, pair.target, s) for s in (None, ddtree(pair.drafter))]
        return errors, [call.args[0].getMessage() for call in handle.call_args_list]

    (without, with_trees), (notice,) = in_child(try_both, qwen.miniature())
    assert without == "accepted"
    assert "ddtree" in with_trees
    assert "0.36.1" in notice and "vllm>=0.35,<0.36" in notice


def check_changed_target(llm, change):
    """Has the tree runner's checks look at copies of a real target's parts, one of them changed."""
    from vllm_ddtree.spec_decode.startup.support import check_model_state
    from vllm_ddtree.spec_decode.verify.attention import check_layer

    runner = runner_of(llm)
    layer = copy.copy(next(iter(runner.compilation_config.static_forward_context.values())))
    layer.impl, layer._buffers = copy.copy(layer.impl), dict(layer._buffers)
    state = copy.copy(runner.model_state)
    if change is not None:
        setattr(*change(layer, state))
    check_model_state(state)
    check_layer(layer)


def back_end(**methods):
    members = {name: staticmethod(lambda value=value: value) for name, value in methods.items()}
    return lambda layer, _: (layer, "attn_backend", type("Other", (layer.attn_backend,), members))


def subclassed(part, name):
    return part, "__class__", type(name, (type(part),), {})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (back_end(get_name="ROCM_ATTN"), "ROCM_ATTN: it has no tree mask; set attention_backend"),
        (back_end(is_sparse=True), "layers .* keep state that assumes a chain"),
        (lambda layer, _: subclassed(layer, "Sinks"), "Sinks layers .* assumes a chain"),
        (lambda _, state: subclassed(state, "Ngrams"), "Ngrams.* a step's rows in order"),
        (lambda layer, _: (layer, "kv_cache_dtype", "nvfp4"), "nvfp4 KV cache"),
        (lambda layer, _: (layer, "_k_scale", torch.ones(2)), "one scale a tensor"),
        (lambda layer, _: (layer.impl, "alibi_slopes", [0.5]), "ALiBi: its bias goes by row"),
    ],
)
def test_a_target_that_cannot_hold_a_tree_is_refused_as_it_loads(plain, change, message):
    plain.call(check_changed_target, None)
    with pytest.raises(EngineError, match=f"ddtree cannot run with .*{message}"):
        plain.call(check_changed_target, change)
