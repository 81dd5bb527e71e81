"""Structured output keeps its tree: each node's mask follows its own path."""

import json
import re

import pytest
from vllm.sampling_params import StructuredOutputsParams

from tests.engines import Engine, assert_same, assert_side_branches_accepted, ddtree
from vllm_ddtree._harness.miniatures import qwen

pytestmark = pytest.mark.slow

WORD = {"type": "string", "pattern": "^[et ]{6,12}$"}
SCHEMA = {
    "type": "object",
    "properties": {"a": WORD, "b": WORD},
    "required": ["a", "b"],
    "additionalProperties": False,
}
# Siblings lead to different states, and the likeliest token is often illegal.
PATTERN = "(e[t ]e|t[e ]|  t){6}"
CHOICES = ["eetet te", "tete ee t", "te tet", "ee tt ee"]
GRAMMAR = 'root ::= pair pair pair pair "."\npair ::= "e" [t ] | "t" [e ] "t"'
CONSTRAINTS = {
    "json": (SCHEMA, lambda text: set(json.loads(text)) == {"a", "b"}),
    "regex": (PATTERN, re.compile(PATTERN).fullmatch),
    "choice": (CHOICES, CHOICES.__contains__),
    "grammar": (GRAMMAR, re.compile(r"(e[t ]|t[e ]t){4}\.").fullmatch),
}
PROMPTS = qwen.prompts([5, 12, 21, 9], ids=qwen.LETTERS)


def requests(kind):
    """Three constrained requests and a free neighbour."""
    base = {"temperature": 1.0, "max_tokens": 80}
    constrained = [
        base
        | {
            "seed": seed,
            "structured_outputs": StructuredOutputsParams(**{kind: CONSTRAINTS[kind][0]}),
        }
        for seed in range(3)
    ]
    return [*constrained, base | {"seed": 9, "max_tokens": 20}]


def check(kind, answers, expected):
    assert_same(answers, expected)
    for answer in answers[:3]:
        assert answer.finish_reason == "stop"
        assert CONSTRAINTS[kind][1](answer.text)
    assert_side_branches_accepted(answers[:3])


@pytest.mark.parametrize("kind", CONSTRAINTS)
def test_a_constraint_gives_plain_vllms_tokens(plain, trees, kind):
    # White space between JSON tokens is unbounded, and a space is one of the likely tokens.
    bias = dict.fromkeys(map(ord, '":,}'), 25.0) if kind == "json" else {}
    params = [one | {"logit_bias": bias} for one in requests(kind)]
    check(kind, trees.generate(PROMPTS, params), plain.generate(PROMPTS, params))


def test_a_grammar_may_end_in_the_middle_of_a_path(plain, trees, plant):
    expected = plain.generate(PROMPTS, requests("regex"))
    longer = [type(e)(e.tokens + [ord("t")] * 5, "", "", None) for e in expected]
    plant(PROMPTS, longer)
    answers = trees.generate(PROMPTS, requests("regex"))
    assert_same(answers, expected)
    for answer in answers[:3]:
        assert set(answer.lengths_within(len(answer.tokens))[:-1]) == {6}


@pytest.mark.parametrize(
    ("backend", "async_scheduling"), [("xgrammar", False), ("guidance", True), ("outlines", False)]
)
def test_each_grammar_back_end_and_scheduler_keeps_trees(backend, async_scheduling):
    pair = qwen.miniature()
    settings = {"structured_outputs_config": {"backend": backend}}
    results = []
    for spec in (ddtree(pair.drafter, context_lookup=True), None):
        with Engine(pair.target, spec, async_scheduling=async_scheduling, **settings) as engine:
            results.append(engine.generate(PROMPTS, requests("regex")))
    check("regex", *results)
