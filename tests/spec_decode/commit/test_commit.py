"""What a step leaves in the caches, and that the checks notice each classic bug."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

from tests.engines import (
    assert_side_branches_accepted,
    generate,
    runner_of,
    take_steps,
)
from vllm_ddtree._harness.miniatures import qwen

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


def without(kind):
    def bug(runner):
        kept = [state for state in runner.states if type(state).__name__ != kind]
        assert len(kept) < len(runner.states)
        return mock.patch.object(runner, "states", kept)

    return pytest.param(bug, id=f"no {kind}")


def after_layout(runner, damage):
    write = runner.layout.write

    def write_badly(step):
        write(step)
        damage(step)

    return mock.patch.object(runner.layout, "write", write_badly)


def positions_by_index(runner):
    def damage(step):
        step.positions.copy_(step.positions[0] + torch.arange(step.num_tokens))

    return after_layout(runner, damage)


def sibling_visible(runner):
    def damage(step):
        step.ancestors[2:, 0] |= 0b10

    return after_layout(runner, damage)


def hidden_states_not_gathered(runner):
    commit = runner.commit
    return mock.patch.object(runner, "commit", lambda step: commit(replace(step, hidden_states=[])))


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
    "bug",
    [
        without("PagedKV"),
        without("BatchRows"),
        positions_by_index,
        sibling_visible,
        hidden_states_not_gathered,
    ],
)
def test_a_planted_bug_is_noticed(trees, expected, bug):
    found = trees.call(committed_kv_with, bug)
    with pytest.raises(AssertionError):
        assert_committed(found, expected)


def rows_for_the_drafter(llm, prompts):
    """Each accepted path as the drafter is handed it: its text's length, its ids and positions."""
    proposer, paths = runner_of(llm).speculator, []
    propose, states = proposer.propose, proposer.req_states

    def note(step, *args, **kwargs):
        for index, slot in enumerate(step.idx_mapping.tolist() if step.accepted else ()):
            if step.num_draft_tokens_per_req[index]:
                start, count = step.query_start_loc_np[index], step.accepted.num_sampled[index]
                text = states.all_token_ids.gpu[slot, : states.total_len.gpu[slot]].tolist()
                rows = (step.input_ids, step.positions)
                paths.append((text, *(values[start : start + count].tolist() for values in rows)))
        return propose(step, *args, **kwargs)

    with mock.patch.object(proposer, "propose", note):
        return generate(llm, prompts, {}), paths


def test_the_drafter_is_handed_each_paths_ids_and_positions_as_a_chain(trees):
    # The second wave is prefilled beside the trees of the first.
    prompts = qwen.prompts(range(5, 45))
    answers, paths = trees.call(rows_for_the_drafter, prompts)
    assert_side_branches_accepted(answers)
    assert max(len(ids) for _, ids, _ in paths) > 3
    for text, ids, positions in paths:
        assert positions == list(range(len(text) - 1 - len(ids), len(text) - 1))
        assert ids == [text[position] for position in positions]
