"""What a step leaves in the caches, and that the checks notice each classic bug."""

from unittest import mock

import pytest
import torch

from tests.engines import (
    Engine,
    assert_same,
    assert_side_branches_accepted,
    ddtree,
    runner_of,
    take_steps,
)
from tests.miniatures import qwen

pytestmark = pytest.mark.slow

PAGE = 16
(PROMPT,) = qwen.prompts([PAGE - 2])


def committed_kv(llm, prompt, num_tokens):
    """Generates at least `num_tokens`. Returns them, each layer's KV for them, and the steps."""
    from vllm import SamplingParams

    engine = llm.llm_engine
    llm.reset_prefix_cache()
    take_steps(llm)
    engine.add_request(
        "kv", {"prompt_token_ids": prompt}, SamplingParams(temperature=0, max_tokens=200)
    )
    tokens = []
    while len(tokens) < num_tokens:
        for output in engine.step():
            tokens = list(output.outputs[0].token_ids)
    scheduler = engine.engine_core.engine_core.scheduler
    (pages,) = scheduler.kv_cache_manager.get_block_ids(*scheduler.requests)
    layers = runner_of(llm).compilation_config.static_forward_context
    length = len(prompt) + num_tokens - 1
    kv = {
        name: layer.kv_cache[pages].transpose(1, 2).flatten(0, 1)[:length].clone()
        for name, layer in layers.items()
    }
    engine.abort_request(["kv"])
    for _ in range(3):
        engine.step()
    return tokens[:num_tokens], kv, take_steps(llm).get("kv", [])


def no_compaction(runner):
    return mock.patch.object(runner, "compactor", lambda *_: None)


def after_layout(runner, damage):
    write = runner.layout.write

    def write_badly(tree, idx_mapping, batch):
        write(tree, idx_mapping, batch)
        damage(batch)

    return mock.patch.object(runner.layout, "write", write_badly)


def positions_by_index(runner):
    def damage(batch):
        batch.positions.copy_(batch.positions[0] + torch.arange(batch.num_tokens))

    return after_layout(runner, damage)


def sibling_visible(runner):
    def damage(batch):
        runner.layout.ancestors[2 : batch.num_tokens, 0] |= 0b10

    return after_layout(runner, damage)


def hidden_states_not_gathered(runner):
    propose = runner.speculator.propose

    def propose_badly(*args, **kwargs):
        runner.speculator.source_rows = None
        return propose(*args, **kwargs)

    return mock.patch.object(runner.speculator, "propose", propose_badly)


def committed_kv_with(llm, bug):
    with bug(runner_of(llm)):
        return committed_kv(llm, PROMPT, 48)


@pytest.fixture(scope="module")
def expected(plain, trees):
    tokens, target_kv, _ = plain.call(committed_kv, PROMPT, 48)
    # A plain run has no drafter, so the drafter's cache is compared with a prefill's.
    _, prefilled, _ = trees.call(committed_kv, PROMPT + tokens[:-1], 1)
    assert len(prefilled) > len(target_kv)
    return tokens, prefilled | target_kv


def assert_committed(found, expected):
    assert found[0] == expected[0]
    torch.testing.assert_close(found[1], expected[1], atol=1e-4, rtol=0)


def test_kv_equals_a_plain_runs_after_side_branches_cross_pages(trees, expected):
    *found, steps = trees.call(committed_kv, PROMPT, 48)
    assert_committed(found, expected)
    root, crossings = len(PROMPT), 0
    for step in steps:
        moves = enumerate(step["path"], start=1)
        crossings += any((root + to) // PAGE != (root + node) // PAGE for to, node in moves)
        root += len(step["emitted"])
    assert crossings >= 2


@pytest.mark.parametrize(
    "bug", [no_compaction, positions_by_index, sibling_visible, hidden_states_not_gathered]
)
def test_a_planted_bug_is_noticed(trees, expected, bug):
    found = trees.call(committed_kv_with, bug)
    with pytest.raises(AssertionError):
        assert_committed(found, expected)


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
                type(layer.impl).__name__ for layer in runner_of(llm)._tree_layers().values()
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
