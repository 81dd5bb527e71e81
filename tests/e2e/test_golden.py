"""The demo pair against transformers' tokens and the paper authors' acceptance."""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import mean

import pytest
import torch

from tests.engines import (
    DEMO_DRAFTER,
    DEMO_TARGET,
    GOLDEN,
    Answer,
    Engine,
    assert_same,
    assert_side_branches_accepted,
    ddtree,
)
from tests.servers import Server

pytestmark = pytest.mark.slow

PROMPTS = [case["prompt_ids"] for case in GOLDEN]
TOKENS = [case["tokens"] for case in GOLDEN]


def golden_mean(budget):
    return mean(n for case in GOLDEN for n in case["acceptance"][f"ddtree-{budget}"])


@pytest.fixture(scope="module")
def oracle():
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(DEMO_TARGET, dtype=torch.float32)

    @torch.inference_mode()
    def logits_of_answer(prompt, answer):
        return model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]

    return logits_of_answer


def test_golden_tokens_are_transformers_greedy_tokens(oracle):
    for prompt, tokens in zip(PROMPTS, TOKENS, strict=True):
        assert oracle(prompt, tokens).argmax(1).tolist() == tokens


@pytest.mark.parametrize(("page_size", "budget"), [(16, 15), (32, 3), (64, 63)])
def test_tokens_and_acceptance_match_alone_and_in_a_batch(page_size, budget):
    spec = ddtree(DEMO_DRAFTER, budget)
    with Engine(DEMO_TARGET, spec, block_size=page_size, max_num_seqs=8) as engine:
        alone = [engine.generate([prompt], max_tokens=64)[0] for prompt in PROMPTS]
        together = engine.generate(PROMPTS, max_tokens=64)
    for answers in (alone, together):
        assert [answer.tokens for answer in answers] == TOKENS
        assert_side_branches_accepted(answers)
        # The answers are as long, so this holds the mean acceptance, less what ran past their ends.
        num_steps = sum(len(answer.lengths_within(len(answer.tokens))) for answer in answers)
        golden = [case["acceptance"][f"ddtree-{budget}"] for case in GOLDEN]
        assert num_steps == pytest.approx(sum(map(len, golden)), rel=0.01)
        for answer, case, expected in zip(answers, GOLDEN, golden, strict=True):
            # The authors' token buffer ends `budget + 1` past the limit. Below a budget of 7 that
            # cuts the drafter's block of 8 short in the last steps, which shifts their depths.
            whole_blocks = min(len(answer.tokens), 64 + budget - 5)
            found = answer.lengths_within(whole_blocks)
            assert found == (expected if budget >= 7 else expected[: len(found)])
            if budget == 15:
                first = {key: answer.steps[0][key] for key in ("tokens", "parents")}
                assert first == case["first_tree_15"]


def test_bfloat16_accepts_as_much_and_differs_only_at_near_ties(oracle):
    with Engine(DEMO_TARGET, ddtree(DEMO_DRAFTER), dtype="bfloat16") as engine:
        answers = engine.generate(PROMPTS, max_tokens=64)
    assert_side_branches_accepted(answers)
    lengths = []
    for answer, prompt, expected in zip(answers, PROMPTS, TOKENS, strict=True):
        for step in answer.steps:
            nodes = list(zip(step["parents"], step["tokens"], strict=True))
            assert len(set(nodes)) == len(nodes) == 15
            assert all(parent <= index for index, (parent, _) in enumerate(nodes))
        lengths += answer.lengths_within(len(answer.tokens))
        pairs = enumerate(zip(answer.tokens, expected, strict=False))
        if (first := next((i for i, (a, b) in pairs if a != b), None)) is not None:
            logits = oracle(prompt, expected)[first]
            # Logits of 16 to 32 are 0.125 apart in bfloat16.
            assert logits[expected[first]] - logits[answer.tokens[first]] <= 0.25
    assert mean(lengths) == pytest.approx(golden_mean(15), rel=0.03)


def test_seeded_samples_and_default_options_give_plain_vllms_tokens():
    filters = [{}, {"top_k": 40}, {"top_p": 0.9}, {"min_p": 0.05}]
    params = [
        {"temperature": (1.0, 0.7, 0.0)[i % 3], "seed": i, **filters[i % 4]}
        for i in range(len(PROMPTS))
    ]
    with Engine(DEMO_TARGET) as plain:
        expected = plain.generate(PROMPTS, params)
    with Engine(DEMO_TARGET, {"method": "ddtree", "model": DEMO_DRAFTER}) as engine:
        answers = engine.generate(PROMPTS[:2], params[:2])
        answers += engine.generate(PROMPTS[2:], params[2:])
    assert_same(answers, expected)
    assert_side_branches_accepted(answers)


@pytest.mark.parametrize(
    "page_size", [16, *(pytest.param(size, marks=pytest.mark.extended) for size in (32, 64))]
)
def test_vllm_serve_gives_the_same_tokens_streamed_and_not(page_size):
    spec = ddtree(DEMO_DRAFTER, 7)
    command = [Path(sys.executable).with_name("vllm")] if page_size == 16 else None
    with Server(DEMO_TARGET, spec, command=command, block_size=page_size) as server:

        def ask(case, stream):
            reply = server.client.chat.completions.create(
                model=DEMO_TARGET,
                messages=[{"role": "user", "content": case["prompt"]}],
                temperature=0,
                max_tokens=64,
                stream=stream,
                extra_body={"return_token_ids": True},
            )
            chunks = reply if stream else [reply]
            return [
                t for chunk in chunks for t in getattr(chunk.choices[0], "token_ids", None) or []
            ]

        server.take_steps()
        for clients in (1, 8):
            for stream in (False, True):
                with ThreadPoolExecutor(clients) as pool:
                    assert list(pool.map(ask, GOLDEN, [stream] * len(GOLDEN))) == TOKENS
        assert_side_branches_accepted([Answer([], "", "", None, server.take_steps())])
