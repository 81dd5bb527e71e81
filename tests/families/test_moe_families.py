"""Qwen3-MoE, gpt-oss, Laguna and Nemotron-H's experts, as published, against transformers."""

import pytest
import torch

from tests.engines import Engine, assert_side_branches_accepted, ddtree
from tests.families import hybrids, moe
from tests.faults import rigs
from tests.faults.traffic import Job, run
from vllm_ddtree._harness.miniatures import qwen

pytestmark = pytest.mark.slow

FAMILIES = {"qwen3_moe": moe.qwen3_moe, "gpt_oss": moe.gpt_oss, "laguna": moe.laguna}
# Of the launch lines that people use, what reaches the engine.
LAUNCH = {"laguna": {"moe_backend": "triton", "trust_remote_code": True}}
# One prompt ends inside the window and one far past it. The last joins a step of trees.
JOBS = [
    Job(prompt, {"logprobs": 0}, arrives)
    for prompt, arrives in zip(qwen.prompts([5, 45, 21]), (0, 0, 3), strict=True)
]


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, tmp_path_factory):
    pair = FAMILIES[request.param](tmp_path_factory.mktemp(request.param))
    return pair, pair.oracle(), LAUNCH.get(request.param, {})


def assert_exact(oracle, answers):
    """Few tokens are likely, so their probabilities show faults that the tokens would hide."""
    rigs.assert_greedy(oracle, JOBS, answers)
    for job, answer in zip(JOBS, answers, strict=True):
        logits = oracle(torch.tensor([job.prompt + answer.tokens[:-1]])).logits[0]
        expected = logits[len(job.prompt) - 1 :].log_softmax(1).amax(1)
        steps = zip(answer.output.outputs[0].logprobs, answer.tokens, strict=True)
        found = torch.tensor([step[token].logprob for step, token in steps])
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_trees_give_transformers_tokens(family):
    pair, oracle, launch = family
    with rigs.start(pair, ddtree(pair.drafter, rigs.BUDGET), 256, **launch) as engine:
        answers = run(engine, JOBS, audit=False).answers
        plain = run(engine, JOBS, width=0, audit=False).answers
    assert_exact(oracle, answers)
    assert_side_branches_accepted(answers)
    assert_exact(oracle, plain)


def num_accepted(llm):
    name = "vllm:spec_decode_num_accepted_tokens"
    return sum(metric.value for metric in llm.get_metrics() if metric.name == name)


def test_stock_dflash_gives_them_too(family):
    pair, oracle, launch = family
    dflash = {"method": "dflash", "model": str(pair.drafter), "num_speculative_tokens": rigs.DEPTH}
    with rigs.start(pair, dflash, 256, **launch) as engine:
        assert_exact(oracle, run(engine, JOBS, audit=False).answers)
        assert engine.call(num_accepted) > 0


def test_experts_without_a_gate_in_a_latent_space(monkeypatch):
    architecture, config = hybrids.FAMILIES["nemotron-h"]
    config = config | {"hybrid_override_pattern": "M*E", "routed_scaling_factor": 2.5}
    config |= {"n_routed_experts": 8, "num_experts_per_tok": 3, "n_group": 1, "topk_group": 1}
    config |= {"moe_intermediate_size": 48, "moe_shared_expert_intermediate_size": 32}
    config |= {"moe_latent_size": 32}
    monkeypatch.setitem(hybrids.FAMILIES, "nemotron-h-moe", (architecture, config))
    pair = hybrids.miniature("nemotron-h-moe")
    with Engine(pair.target, ddtree(pair.drafter, rigs.BUDGET)) as engine:
        answers = engine.generate([job.prompt for job in JOBS], logprobs=0)
    assert_exact(pair.oracle(), answers)
    assert_side_branches_accepted(answers)
