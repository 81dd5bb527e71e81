"""Every sampling parameter gives plain vLLM's tokens, and keeps its tree."""

import random

import pytest
import torch

from tests.engines import (
    Engine,
    EngineError,
    assert_same,
    assert_side_branches_accepted,
    ddtree,
    runner_of,
)
from vllm_ddtree._harness.miniatures import qwen

pytestmark = pytest.mark.slow

E, T, SPACE = map(ord, "et ")
FEATURES = {
    "temperature": {"temperature": 0.6},
    "top_k": {"top_k": 3},
    "top_p": {"top_p": 0.8},
    "min_p": {"min_p": 0.3},
    "repetition_penalty": {"repetition_penalty": 1.5},
    "presence_penalty": {"presence_penalty": 1.5},
    "frequency_penalty": {"frequency_penalty": 0.4},
    "frequency_reward": {"frequency_penalty": -0.2},
    "bad_words": {"bad_words": ["ee", "t e", "ett"]},
    "min_tokens": {"min_tokens": 9, "stop_token_ids": [T]},
    "thinking_budget": {"thinking_token_budget": 2},
    "logit_bias": {"logit_bias": {T: 1.5, 300: -2.0}},
    "allowed_tokens": {"allowed_token_ids": [E, T, 260]},
}


def logprobs_of(answer):
    (sample,) = [s for s in answer.output.outputs if list(s.token_ids) == answer.tokens][:1]
    entries = [*(answer.output.prompt_logprobs or [None])[1:], *(sample.logprobs or [])]
    return {(i, token): v.logprob for i, entry in enumerate(entries) for token, v in entry.items()}


def assert_same_with_logprobs(answers, expected):
    assert_same(answers, expected)
    for answer, wanted in zip(answers, expected, strict=True):
        assert logprobs_of(answer) == pytest.approx(logprobs_of(wanted), abs=1e-3)


@pytest.mark.parametrize("feature", FEATURES)
def test_a_feature_follows_each_nodes_own_path(plain, trees, feature):
    prompts = qwen.prompts([5, 17, 30])
    bare = [{"temperature": 1.0, "seed": seed, "max_tokens": 24} for seed in range(3)]
    params = [one | FEATURES[feature] for one in bare]
    expected = plain.generate(prompts, params)
    assert [a.tokens for a in expected] != [a.tokens for a in plain.generate(prompts, bare)]
    answers = trees.generate(prompts, params)
    assert_same(answers, expected)
    assert_side_branches_accepted(answers)


@pytest.mark.parametrize("feature", ["frequency_penalty", "bad_words", "thinking_budget"])
def test_a_feature_holds_deep_in_a_late_branch(plain, trees, plant, feature):
    prompts = qwen.prompts([6, 11], seed=1)
    params = {"temperature": 1.0, "seed": 4, "max_tokens": 37} | FEATURES[feature]
    expected = plain.generate(prompts, params)
    plant(prompts, expected)
    answers = trees.generate(prompts, params)
    assert_same(answers, expected)
    assert [answer.lengths_within(37) for answer in answers] == [[6] * 6] * 2


def test_two_hundred_mixed_requests_give_the_same_tokens_and_logprobs(plain, trees):
    draw = random.Random(0)
    extras = [{"logprobs": 3}, {"logprobs": 0, "prompt_logprobs": 1}, {"n": 2}, {"stop": ["te e"]}]
    params = []
    for seed in range(208):
        one = {"temperature": draw.choice([0.0, 0.8, 1.0, 1.3]), "seed": seed}
        one["max_tokens"] = draw.randint(9, 20)
        for setting in draw.sample([*FEATURES.values()], 2) + draw.sample(extras, 1):
            one |= setting
        params.append(one | ({} if one["temperature"] else {"n": 1}))
    prompts = qwen.prompts([draw.randint(1, 40) for _ in params], ids=qwen.LETTERS)
    answers = trees.generate(prompts, params)
    assert_same_with_logprobs(answers, plain.generate(prompts, params))
    assert_side_branches_accepted(answers)
    assert sum(bool(logprobs_of(answer)) for answer in answers) > 50


def test_processed_logprobs_and_sampling_masks_are_the_emitted_paths():
    pair, prompts = qwen.miniature(), qwen.prompts([4, 19])
    params = {"temperature": 0.9, "seed": 3, "top_k": 3, "frequency_penalty": 0.3, "logprobs": 2}
    settings = {"logprobs_mode": "processed_logprobs", "return_sampling_mask": True}
    results = []
    for spec in (ddtree(pair.drafter), None):
        with Engine(pair.target, spec, **settings) as engine:
            results.append(engine.generate(prompts, params | {"max_tokens": 16}))
    assert_same_with_logprobs(*results)
    masks = [[answer.output.outputs[0].sampling_mask for answer in each] for each in results]
    assert masks[0] == masks[1] != [None, None]
    assert_side_branches_accepted(results[0])


def test_a_custom_processor_gets_the_spine_while_its_neighbour_keeps_its_tree(plain, trees):
    prompts = qwen.prompts([9, 9])
    base = {"temperature": 1.0, "seed": 2, "max_tokens": 40}
    params = [base | {"extra_args": {"no_repeats": True}}, base]
    custom, neighbour = answers = trees.generate(prompts, params)
    assert_same(answers, plain.generate(prompts, params))
    assert all(a != b for a, b in zip(custom.tokens, custom.tokens[2:], strict=False))
    assert custom.num_accepted > 0
    assert all(step["parents"] == list(range(7)) for step in custom.steps)
    assert_side_branches_accepted([neighbour])


def test_unseeded_requests_differ_and_a_seed_repeats(trees):
    prompts = qwen.prompts([8]) * 6
    unseeded = trees.generate(prompts, temperature=1.0) + trees.generate(
        prompts[:1], temperature=1.0, n=6
    )
    assert len({tuple(answer.tokens) for answer in unseeded}) == 12
    assert_side_branches_accepted(unseeded)
    seeded = trees.generate(prompts[:3], [{"temperature": 1.0, "seed": s} for s in (7, 7, 8)])
    assert seeded[0].tokens == seeded[1].tokens != seeded[2].tokens


def test_every_kind_of_stop_cuts_an_accepted_path_where_plain_vllm_stops(plain, trees, plant):
    (prompt,) = qwen.prompts([7], ids=qwen.LETTERS)
    base = {
        "temperature": 2.0,
        "seed": 1,
        "max_tokens": 14,
        "allowed_token_ids": list(range(65, 91)),
    }
    (whole,) = plain.generate([prompt], base)
    plant([prompt], [whole])
    stops = [{"max_tokens": count} for count in range(1, 10)]
    stops += [{"stop_token_ids": [token]} for token in whole.tokens[:9]]
    for end in range(2, 10):
        stop = {"stop": [whole.text[end - 2 : end]], "logprobs": 0}
        stops += [stop, stop | {"include_stop_str_in_output": True}]
    # The decoys are this token, on rejected branches.
    stops.append({"stop_token_ids": [E]})
    prompts, params = [prompt] * len(stops), [base | stop for stop in stops]
    answers, expected = trees.generate(prompts, params), plain.generate(prompts, params)
    assert [a.text for a in answers] == [e.text for e in expected]
    assert_same_with_logprobs(answers, expected)
    assert {answer.finish_reason for answer in answers} == {"stop", "length"}
    assert all(answer.lengths[0] == 6 for answer in answers if len(answer.tokens) > 1)


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU picks one way only")
def test_engine_tests_notice_a_fault_in_the_picks_that_only_a_gpu_makes():
    def spoil_picks(llm):
        picker = runner_of(llm).rejection_sampler.picker
        picker.at_every_node = lambda logits, step: logits.argmin(1)

    pair = qwen.miniature()
    with Engine(pair.target, ddtree(pair.drafter)) as engine:
        engine.call(spoil_picks)
        with pytest.raises(EngineError, match="a CPU and a GPU would emit different tokens"):
            engine.generate(qwen.prompts([5]))
