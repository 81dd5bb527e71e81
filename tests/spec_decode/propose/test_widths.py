"""A narrow step ranks fewer depths, and must still verify the first nodes of the whole tree."""

from unittest import mock

import pytest

from tests.engines import (
    Engine,
    assert_same,
    assert_side_branches_accepted,
    ddtree,
    generate,
    runner_of,
)
from vllm_ddtree._harness.miniatures import qwen

WIDTHS = [1, 2, 3, 5]
PROMPTS = qwen.prompts([30, 9, 17])
PARAMS = [{"temperature": t, "seed": 1, "max_tokens": 96, "ignore_eos": True} for t in (0, 1, 0.7)]


def whole_and_narrow(llm):
    """Drafts a whole tree at each step and verifies none, so that every position gets one."""
    from vllm_ddtree.spec_decode.observe.survey import cycling_widths

    proposer, trees = runner_of(llm).speculator, {}
    propose = proposer.propose

    def record(batch, *args, **kwargs):
        packed = propose(batch, *args, **kwargs | {"num_speculative_tokens": None})
        for name, slot in zip(batch.req_ids, batch.idx_mapping.tolist(), strict=True):
            nodes = proposer.tree.tokens[slot].tolist(), proposer.tree.parents[slot].tolist()
            trees[name, int(proposer.req_states.total_len.gpu[slot])] = nodes
        return packed

    with mock.patch.object(proposer, "propose", record), cycling_widths(llm, [0]):
        plain = generate(llm, PROMPTS, PARAMS)
    with cycling_widths(llm, WIDTHS):
        narrow = generate(llm, PROMPTS, PARAMS)
    whole = {(int(name.split("-")[0]), length): tree for (name, length), tree in trees.items()}
    return whole, plain, narrow


@pytest.mark.slow
def test_a_narrow_tree_is_the_start_of_the_whole_one():
    pair = qwen.miniature()
    spec = ddtree(pair.drafter, budget_policy="adaptive")
    with Engine(pair.target, spec) as engine:
        whole, plain, narrow = engine.call(whole_and_narrow)
    assert_same(narrow, plain)
    assert_side_branches_accepted(narrow)
    for index, (prompt, answer) in enumerate(zip(PROMPTS, narrow, strict=True)):
        assert {len(step["tokens"]) for step in answer.steps} == set(WIDTHS)
        length = len(prompt) + 1
        for step, num_emitted in zip(answer.steps, answer.lengths_within(96), strict=False):
            tokens, parents = (nodes[: len(step["tokens"])] for nodes in whole[index, length])
            assert (step["tokens"], step["parents"]) == (tokens, parents)
            length += num_emitted
