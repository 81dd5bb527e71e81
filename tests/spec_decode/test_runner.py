"""Whole steps, at any budget and on each back end."""

import gc
import weakref

import pytest

from tests.engines import Engine, assert_same, assert_side_branches_accepted, ddtree, runner_of
from vllm_ddtree._harness.miniatures import qwen

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("budget", "options"),
    [
        (1, {}),
        (2, {"kernels": "torch"}),
        (40, {"max_depth": 2, "context_lookup": True}),
        (512, {"context_lookup": True}),
    ],
)
def test_any_budget_is_exact_with_chunked_prefill_and_ragged_trees(plain, budget, options):
    prompts = qwen.prompts([1, 2, 3, 8, 9, 16, 41, 42, 150], seed=budget)
    params = [{"temperature": i % 2, "seed": i, "max_tokens": 12 + 3 * i} for i in range(9)]
    pair = qwen.miniature()
    limits = {"max_num_batched_tokens": 700 if budget == 512 else 64, "max_model_len": 1024}
    with Engine(
        pair.target, ddtree(pair.drafter, budget, **options), max_num_seqs=5, **limits
    ) as engine:
        answers = engine.generate(prompts, params)
    assert_same(answers, plain.generate(prompts, params))
    steps = [step for answer in answers for step in answer.steps]
    assert max(len(step["tokens"]) for step in steps) == budget
    assert 0 < max(len(step["path"]) for step in steps) <= options.get("max_depth", budget)
    if budget > 1:
        assert_side_branches_accepted(answers)


def test_the_gpus_kernels_run_end_to_end_over_vllms_triton_back_end():
    pair = qwen.miniature(head_size=128, block_size=16)
    prompts = qwen.prompts([13, 37])
    params = [{"max_tokens": 12}, {"max_tokens": 12, "temperature": 1.0, "seed": 1}]
    spec = ddtree(pair.drafter, 19, kernels="triton", context_lookup=True)
    spec["attention_backend"] = "TRITON_ATTN"
    # The second prompt's prefill shares steps with the first one's trees.
    limits = {"max_num_seqs": 2, "max_num_batched_tokens": 44}
    with Engine(pair.target, spec, attention_backend="TRITON_ATTN", **limits) as engine:
        answers = engine.generate(prompts, params)
        kinds = engine.call(
            lambda llm: {
                type(layer.impl).__name__ for layer in runner_of(llm).tree_layers().values()
            }
        )
    assert kinds == {"TreeTritonAttentionImpl"}
    with Engine(pair.target) as plain:
        assert_same(answers, plain.generate(prompts, params))
    assert_side_branches_accepted(answers)


def trees_around_a_dummy_run(llm):
    runner = runner_of(llm)
    runner.speculator.tree.tokens.fill_(7)
    runner._dummy_run(runner.max_num_reqs * (runner.budget + 1), uniform_decode=True)
    return runner.speculator.tree.tokens.unique().tolist()


def test_a_dummy_run_leaves_the_trees_of_waiting_requests_alone(trees):
    assert trees.call(trees_around_a_dummy_run) == [7]


def test_shutting_down_lets_go_of_the_caches():
    def survivors(llm):
        runner = runner_of(llm)
        caches = [weakref.ref(cache) for cache, _ in runner.states[0]._table.layers]
        llm.llm_engine.engine_core.shutdown()
        gc.collect()
        return [cache() is not None for cache in caches]

    pair = qwen.miniature()
    with Engine(pair.target, ddtree(pair.drafter)) as engine:
        assert_side_branches_accepted(engine.generate(qwen.prompts([9])))
        assert engine.call(survivors) == [False] * qwen.SIZES.layers
