"""vLLM's torch.compile mode on the host: cold, beside stock DFlash's cache entry, and cached."""

import pytest

from tests.engines import Engine, assert_same, assert_side_branches_accepted, ddtree
from tests.miniatures import kimi, qwen

pytestmark = [pytest.mark.slow, pytest.mark.extended]

BUDGET = 7  # the drafters' depth, so that nothing but the method sets DFlash's config apart
PROMPTS = qwen.prompts([5, 21, 37])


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
    [(qwen, 1), (qwen, 2), (kimi, 1), (kimi, 2)],
    ids=["qwen", "qwen-pp2", "kimi", "kimi-pp2"],
)
def test_compiled_models_give_the_eager_tokens_and_acceptance(model, num_stages, tmp_path):
    pair = model.miniature()
    trees = ddtree(pair.drafter, BUDGET)
    chain = {"method": "dflash", "model": str(pair.drafter), "num_speculative_tokens": BUDGET}
    eager, _ = run(pair, trees)
    assert_side_branches_accepted(eager)

    compiled = {
        "compilation_config": {"mode": 3, "backend": "eager"},
        "pipeline_parallel_size": num_stages,
        "env": {"VLLM_CACHE_ROOT": str(tmp_path), "VLLM_ALLOW_INSECURE_SERIALIZATION": "1"},
    }
    num_models = num_stages + 1
    stock, counts = run(pair, chain, **compiled)
    assert_same(stock, eager)
    assert counts == (num_models, 0)
    for expected in ((num_models, 0), (0, num_models)):
        answers, counts = run(pair, trees, **compiled)
        assert counts == expected
        assert_same(answers, eager)
        assert [answer.lengths for answer in answers] == [answer.lengths for answer in eager]
