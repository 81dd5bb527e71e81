"""Any target and drafter, against the same target without speculation.

    pytest tests/e2e --target TARGET --drafter DRAFTER [--engine-args '{"tensor_parallel_size": 2}']

In float32 the tokens must be equal. In 16 bits a near tie may flip, as it does between batch sizes
in plain vLLM, so there the plain engine scores each answer. One engine runs at a time.
"""

from dataclasses import dataclass
from statistics import mean

import pytest

from tests.engines import Engine, assert_same, assert_side_branches_accepted, ddtree, generate

pytestmark = pytest.mark.slow

QUESTIONS = [
    "Repeat the word 'harbour' ten times, with spaces between.",
    "Write a Python function that checks whether a number is prime.",
    "A train covers 180 km in 2.5 hours. What is its speed? Think step by step.",
    "Explain in three sentences why the sky is blue.",
    "List the planets in order from the Sun.",
    "Translate into French: the library closes at six.",
]
LONG_QUESTION = "".join(f"Shelf {i} holds {i * 7 % 23} books. " for i in range(30)) + "Summarise."
SCHEMA = {
    "type": "array",
    "items": {"enum": ["earth", "eta", "tea", "theta"]},
    "minItems": 8,
    "maxItems": 8,
}
VARIANTS = {
    "fixed budget": ({}, {}),
    "defaults in short steps": (
        {"budget_policy": "adaptive", "context_lookup": True},
        {"long_prefill_token_threshold": 96, "max_num_seqs": 4, "async_scheduling": False},
    ),
}
GREEDY = ["alone", "batch", "long prompt", "next turn"]
# The plain engine cannot score these afterwards, since their tokens are not its first choices.
STEERED = ["seeded", "penalties", "json"]


@dataclass
class Results:
    answers: dict  # by variant and scenario
    expected: dict
    gaps: dict  # for each greedy token, how far below the plain engine's best it lies
    is_exact: bool
    chain_reason: str | None


def chat_prompts(llm, questions):
    tokenizer = llm.get_tokenizer()
    if not getattr(tokenizer, "chat_template", None):
        return [tokenizer.encode(question) for question in questions]
    chats = [[{"role": "user", "content": question}] for question in questions]
    settings = {"add_generation_prompt": True, "tokenize": True, "return_dict": False}
    return [list(tokenizer.apply_chat_template(chat, **settings)) for chat in chats]


def ask_everything(llm):
    from vllm.sampling_params import StructuredOutputsParams

    *prompts, long_prompt = chat_prompts(llm, [*QUESTIONS, LONG_QUESTION])
    greedy = {"max_tokens": 48}
    seeded = [greedy | {"temperature": 0.8, "top_p": 0.95, "seed": i} for i in range(len(prompts))]
    schema = {"structured_outputs": StructuredOutputsParams(json=SCHEMA)}
    answers = {
        "alone": generate(llm, prompts[:1], greedy),
        "batch": generate(llm, prompts, greedy),
        "long prompt": generate(llm, [*prompts[:2], long_prompt], greedy),
    }
    turns = [prompt + a.tokens[:-1] for prompt, a in zip(prompts, answers["batch"], strict=True)]
    return answers | {
        "next turn": generate(llm, turns, greedy),
        "seeded": generate(llm, prompts, seeded),
        "penalties": generate(llm, prompts, greedy | {"repetition_penalty": 1.2}),
        "json": generate(llm, prompts, greedy | schema),
    }


def measure_gaps(llm, answers):
    texts = [answer.output.prompt_token_ids + answer.tokens for answer in answers]
    scored = generate(llm, texts, {"max_tokens": 1, "prompt_logprobs": 1})
    return [
        max(entry.logprob for entry in entries.values()) - entries[token].logprob
        for answer, scores in zip(answers, scored, strict=True)
        for token, entries in zip(
            answer.tokens, scores.output.prompt_logprobs[-len(answer.tokens) :], strict=True
        )
    ]


def describe(llm):
    from vllm_ddtree.spec_decode.startup.support import chain_reason

    config = llm.llm_engine.vllm_config
    model, cache = config.model_config, config.cache_config
    return model.dtype.itemsize == 4 and cache.cache_dtype == "auto", chain_reason(config)


@pytest.fixture(scope="module")
def results(pair):
    answers = {}
    for variant, (options, arguments) in VARIANTS.items():
        spec = ddtree(pair.drafter, pair.budget, **options)
        with Engine(pair.target, spec, **arguments | pair.arguments) as engine:
            answers[variant] = engine.call(ask_everything)
            described = engine.call(describe)
    with Engine(pair.target, **pair.arguments) as plain:
        gaps = {
            (variant, scenario): plain.call(measure_gaps, answers[variant][scenario])
            for variant in VARIANTS
            for scenario in GREEDY
        }
        return Results(answers, plain.call(ask_everything), gaps, *described)


@pytest.mark.parametrize("scenario", GREEDY)
@pytest.mark.parametrize("variant", VARIANTS)
def test_every_greedy_token_is_the_targets_own(pair, results, variant, scenario):
    assert max(results.gaps[variant, scenario]) <= pair.near_tie
    if results.is_exact:
        assert_same(results.answers[variant][scenario], results.expected[scenario])


@pytest.mark.parametrize("scenario", STEERED)
@pytest.mark.parametrize("variant", VARIANTS)
def test_seeds_penalties_and_grammars_give_plain_vllms_tokens(results, variant, scenario):
    answers, expected = results.answers[variant][scenario], results.expected[scenario]
    if results.is_exact:
        assert_same(answers, expected)
    # After one flip the texts part for good, so only their beginnings can be compared.
    alike = [a.tokens[:8] == e.tokens[:8] for a, e in zip(answers, expected, strict=True)]
    assert mean(alike) >= 0.5


def test_the_drafter_fits_its_target(pair, results, record_property):
    answers = results.answers["fixed budget"]
    acceptance = mean(length for answer in answers["batch"] for length in answer.lengths)
    record_property("acceptance_length", acceptance)
    assert acceptance >= pair.min_acceptance, "run `vllm-ddtree check` on this pair"


def test_drafts_are_accepted_in_every_scenario_and_some_off_the_spine(results):
    for scenario, answers in results.answers["fixed budget"].items():
        assert sum(answer.num_accepted for answer in answers) > 0, scenario
    if results.chain_reason:
        pytest.skip(f"this target gets a chain: {results.chain_reason}")
    for answers in results.answers.values():
        assert_side_branches_accepted([answer for each in answers.values() for answer in each])
