"""vLLM's torch.compile mode on the host: cold, beside stock DFlash's cache entry, and cached."""

import os
import re
from inspect import getsource
from pathlib import Path

import pytest

from tests.engines import Engine, assert_same, assert_side_branches_accepted, ddtree
from vllm_ddtree._harness.miniatures import kimi, qwen

pytestmark = [pytest.mark.slow, pytest.mark.extended]

BUDGET = 7  # the drafters' depth, so that nothing but the method sets DFlash's config apart
PROMPTS = qwen.prompts([5, 21, 37])
# Only Inductor's results are cached. Here it calls torch's kernels, and spends no minutes on C++.
INDUCTOR = {
    "mode": 3,
    "backend": "inductor",
    "inductor_compile_config": {"fallback_by_default": True},
}


def empty_compile_cache(folder):
    engine_cache = Path(os.environ.get("VLLM_CACHE_ROOT", "~/.cache/vllm")).expanduser()
    # Without these vLLM would import itself afresh to inspect each model class.
    if (engine_cache / "modelinfos").exists():
        (folder / "modelinfos").symlink_to(engine_cache / "modelinfos")
    return {
        "VLLM_CACHE_ROOT": str(folder),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "TORCHINDUCTOR_VEC_ISA_OK": "1",
    }


def declare_cuda_ops():
    """One of vLLM's passes looks its CUDA ops up by name. No host graph holds any."""
    import torch
    from vllm.compilation.passes.utility import fix_functionalization

    for name in set(re.findall(r"torch\.ops\._C\.(\w+)", getsource(fix_functionalization))):
        torch.library.define(f"_C::{name}", "() -> ()")


def count_compiles(worker):
    from vllm.compilation.counter import compilation_counter as counter

    return counter.num_aot_compiles, counter.num_aot_artifacts_loaded


def run(pair, spec, **arguments):
    """The answers, and how many models were compiled and how many loaded, over all ranks."""
    with Engine(pair.target, spec, **arguments) as engine:
        answers = engine.generate(PROMPTS, max_tokens=24)
        counts = engine.call(lambda llm: llm.collective_rpc(count_compiles))
    return answers, tuple(map(sum, zip(*counts, strict=True)))


@pytest.mark.parametrize(
    ("model", "num_stages"),
    [(qwen, 1), (kimi, 1), (kimi, 2)],
    ids=["qwen", "kimi", "kimi-pp2"],
)
def test_compiled_models_give_the_eager_tokens_and_acceptance(model, num_stages, tmp_path):
    pair = model.miniature()
    trees = ddtree(pair.drafter, BUDGET)
    chain = {"method": "dflash", "model": str(pair.drafter), "num_speculative_tokens": BUDGET}
    eager, _ = run(pair, trees)
    assert_side_branches_accepted(eager)

    compiled = {
        "compilation_config": INDUCTOR,
        "before": declare_cuda_ops,
        "env": empty_compile_cache(tmp_path),
    }
    # Stock DFlash cannot serve K2.6 over a pipeline.
    stock, counts = run(pair, chain, **compiled)
    assert_same(stock, eager)
    assert counts == (2, 0)
    num_models = num_stages + 1
    for expected in ((num_models, 0), (0, num_models)):
        answers, counts = run(pair, trees, pipeline_parallel_size=num_stages, **compiled)
        assert counts == expected
        assert_same(answers, eager)
        assert [answer.lengths for answer in answers] == [answer.lengths for answer in eager]
