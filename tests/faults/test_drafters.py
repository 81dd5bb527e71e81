"""Drafters of every shape draft in the engine what they were trained to draft."""

import json
from dataclasses import replace
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.engines import assert_side_branches_accepted, ddtree, runner_of
from tests.faults import rigs
from tests.faults.reference_drafter import Reference, best_paths
from tests.faults.rigs import BUDGET, assert_greedy
from tests.faults.traffic import PAGE, Job, assert_valid_trees, drive, run
from tests.trees import first_choices
from vllm_ddtree._harness.miniatures import qwen
from vllm_ddtree._harness.miniatures.weights import LIKELY_TOKENS

pytestmark = pytest.mark.slow

# vLLM pads this vocabulary with tokens of logit 0, which would outrank most real ones.
SIZES = replace(qwen.SIZES, layers=6, tapped_layers=(1, 3), vocab=390)
YARN = {
    "rope_type": "yarn",
    "rope_theta": 10000.0,
    "factor": 16.0,
    "original_max_position_embeddings": 128,
}


def z_lab(config, weights, target):
    """Shares the target's head, rotates unlike it, and was published for 64 positions."""
    del config["rope_theta"]
    rope = {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.5}
    config |= {"rope_parameters": rope, "is_neox_style": False, "max_position_embeddings": 64}
    return config, {"rates": 500.0 ** -(torch.arange(8) / 8), "interleaved": True}


def speculators(config, weights, target):
    """Has a head of its own over a third of the vocabulary, scales its rope, and drafts 8 deep."""
    from transformers import Qwen3Config
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    is_kept = torch.arange(SIZES.vocab) % 3 == 2
    is_kept[list(LIKELY_TOKENS)] = True
    kept = is_kept.nonzero().flatten()
    head = target.lm_head.weight[kept] * 0.75
    weights |= {"t2d": is_kept, "d2t": kept - torch.arange(len(kept)), "lm_head.weight": head}
    dropped = ("rope_theta", "dflash_config", "block_size", "architectures", "num_target_layers")
    layer = {key: value for key, value in config.items() if key not in dropped}
    layer |= {"rope_parameters": YARN, "max_position_embeddings": 2048}
    config = {
        "architectures": ["DFlashDraftModel"],
        "speculators_model_type": "dflash",
        "speculators_config": {
            "algorithm": "dflash",
            "proposal_methods": [{"speculative_tokens": 8}],
            "verifier": {"name_or_path": target.name_or_path},
        },
        "transformer_layer_config": layer,
        "aux_hidden_state_layer_ids": [tap + 1 for tap in SIZES.tapped_layers],
        "block_size": 8,
        "draft_vocab_size": len(kept),
        "mask_token_id": SIZES.mask_token,
        "sample_from_anchor": True,
    }
    rates, amplitude = ROPE_INIT_FUNCTIONS["yarn"](Qwen3Config(**layer), "cpu")
    return config, {"rates": rates, "amplitude": amplitude, "sample_from_anchor": True}


@pytest.fixture(scope="module", params=[z_lab, speculators])
def served(request, tmp_path_factory):
    with mock.patch.object(qwen, "SIZES", SIZES):
        pair = qwen.write(tmp_path_factory.mktemp("pair"))
    target, weights = pair.oracle(), load_file(pair.drafter / "model.safetensors")
    config = json.loads((pair.drafter / "config.json").read_text())
    config, traits = request.param(config, weights, target)
    (pair.drafter / "config.json").write_text(json.dumps(config))
    save_file({k: v.clone() for k, v in weights.items()}, pair.drafter / "new.safetensors")
    (pair.drafter / "new.safetensors").replace(pair.drafter / "model.safetensors")
    reference = Reference(target, weights, SIZES.tapped_layers, SIZES.mask_token, 8, **traits)
    with rigs.start(pair, ddtree(pair.drafter, BUDGET), 256, max_model_len=1100) as engine:
        yield engine, reference


def drafts_and_answers(llm, jobs):
    """Each draft as its text, its candidates and their log probabilities."""
    proposer, drafts = runner_of(llm).speculator, []
    write, states = proposer.write_trees, proposer.req_states

    def keep(edges, idx_mapping):
        for req, slot in enumerate(idx_mapping.tolist()):
            text = states.all_token_ids.gpu[slot, : states.total_len.gpu[slot]].tolist()
            drafts.append((text, *map(torch.tensor, zip(*first_choices(edges, req), strict=True))))
        write(edges, idx_mapping)

    with mock.patch.object(proposer, "write_trees", keep):
        return drafts, drive(llm, jobs, audit=False).answers


def assert_scores_match(drafts, reference):
    for text, tokens, logprobs in drafts:
        expected = reference.logprobs(text)
        torch.testing.assert_close(logprobs, expected.gather(1, tokens), atol=2e-3, rtol=0)
        torch.testing.assert_close(logprobs, expected.topk(BUDGET).values, atol=2e-3, rtol=0)


def test_scores_and_acceptance_are_the_references_at_any_position(served):
    engine, reference = served
    prompts = qwen.prompts([20, 56, 64, 200, 1000])
    jobs = [Job(prompt, {"max_tokens": 16 if len(prompt) < 100 else 6}) for prompt in prompts]
    drafts, answers = engine.call(drafts_and_answers, jobs)
    assert_greedy(reference.target, jobs, answers)
    assert_side_branches_accepted(answers)
    assert len(drafts) > 2 * len(jobs)
    assert_scores_match(drafts, reference)
    for job, answer in zip(jobs[:3], answers, strict=False):
        done = 1
        for length in answer.lengths_within(len(answer.tokens))[:-1]:
            paths = best_paths(reference.logprobs(job.prompt + answer.tokens[:done]), BUDGET)
            ahead = tuple(answer.tokens[done : done + length])
            assert ahead[:-1] in paths and ahead not in paths
            done += length


@pytest.mark.parametrize(
    "mistake",
    [
        lambda right: {"taps": (2, 4)},
        lambda right: {"taps": (0, 2)},
        lambda right: {"interleaved": not right.interleaved},
        lambda right: {"rates": 10000.0 ** -(torch.arange(16) / 16)},  # the target's
    ],
)
def test_the_comparison_notices_shifted_taps_and_another_rope(served, mistake):
    engine, reference = served
    drafts, _ = engine.call(drafts_and_answers, [Job(qwen.prompts([20])[0], {"max_tokens": 4})])
    assert_scores_match(drafts, reference)
    with pytest.raises(AssertionError):
        assert_scores_match(drafts, replace(reference, **mistake(reference)))


@pytest.fixture(scope="module", params=[2, pytest.param(8, marks=pytest.mark.extended)])
def few_tokens(request, tmp_path_factory):
    """The budget is twice the vocabulary, and also more than one request may take of a step."""
    pair = qwen.write(tmp_path_factory.mktemp("pair"), block_size=request.param, vocab=32)
    limits = {"skip_tokenizer_init": True, "long_prefill_token_threshold": 48}
    with rigs.start(pair, ddtree(pair.drafter, 64), **limits) as engine:
        yield engine, pair.oracle(), request.param - 1


def test_a_tree_is_as_large_as_a_small_vocabulary_allows(few_tokens):
    engine, oracle, depth = few_tokens
    jobs = [Job([9])]
    answers = run(engine, jobs).answers
    assert_greedy(oracle, jobs, answers)
    assert_valid_trees(answers, depth)
    assert {len(step["tokens"]) for step in answers[0].steps} == {32 if depth == 1 else 64}
    assert all(token < 32 for step in answers[0].steps for token in step["tokens"])
    assert answers[0].num_off_spine > 0


def test_a_prompt_of_one_new_token_joins_though_a_tree_exceeds_its_share_of_a_step(few_tokens):
    engine, oracle, _ = few_tokens
    prompt = [token % 31 for token in range(PAGE + 1)]
    jobs = [Job(prompt), Job(prompt, arrives=3), Job([9], arrives=5)]
    found = run(engine, jobs)
    assert_greedy(oracle, jobs, found.answers)
    assert any(one.num_rows == 48 for one in found.slices)
    assert all(answer.num_off_spine for answer in found.answers)
