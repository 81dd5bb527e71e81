"""Whatever path wins, the caches end up as if the text had been decoded token by token."""

from unittest import mock

import pytest
import torch

from tests.engines import EngineError, assert_same, assert_side_branches_accepted, runner_of
from tests.faults.rigs import BUDGET, DEPTH
from tests.faults.traffic import PAGE, Job, answers_of, assert_valid_trees, drive, run
from vllm_ddtree._harness.miniatures import qwen

pytestmark = pytest.mark.slow

LONG = {"max_tokens": 48}
PATHS = [(2, 5, 11), (BUDGET,), (), (2, 4, 6, 8, 10, 12, 14)]


def assert_paths_commit(plain, engine, prompts, paths, width):
    expected = answers_of(plain, [Job(prompt, LONG) for prompt in prompts])
    cases = list(zip(prompts, expected, paths, strict=True))
    jobs = [Job(prompt, LONG, plan=(answer.tokens, path)) for prompt, answer, path in cases]
    found = run(engine, jobs, width=width, keep_kv=True)
    assert_same(found.answers, expected)
    for answer, path in zip(found.answers, paths, strict=True):
        whole_steps = answer.steps[: (len(answer.tokens) - 1) // (len(path) + 1)]
        assert {tuple(step["path"]) for step in whole_steps} == {path}
    # The drafter's KV is projected from the hidden states that it was handed, so it shows those.
    texts = [Job(prompt + answer.tokens[:-1], {"max_tokens": 1}) for prompt, answer, _ in cases]
    prefilled = run(engine, texts, keep_kv=True).kv
    assert len(prefilled[0]) == qwen.SIZES.layers + qwen.SIZES.draft_layers
    torch.testing.assert_close(found.kv, prefilled, atol=1e-4, rtol=0)


@pytest.mark.parametrize("paths", [[path] for path in PATHS] + [PATHS], ids=str)
def test_the_kv_of_any_accepted_path_equals_a_prefills(plain, roomy, paths):
    prompts = qwen.prompts(range(9, 9 + len(paths)))
    assert_paths_commit(plain, roomy, prompts, paths, BUDGET)


@pytest.mark.parametrize("width", [PAGE - 1, PAGE, 2 * PAGE + 3])
def test_moves_may_overlap_and_cross_scattered_pages(plain, roomy, width):
    # The requests grow in step, so their pages interleave. Node 3 moves out as node 4 moves in.
    prompts = qwen.prompts(range(PAGE - 2, PAGE + 2), seed=width)
    paths = [(1, 3, 4), (1, 3, 4, width), (width - 1, width), (2, 3, 4, 5, 6)]
    assert_paths_commit(plain, roomy, prompts, paths, width)


def test_the_page_audit_notices_a_stray_write(roomy):
    def drive_badly(llm):
        runner = runner_of(llm)
        cache = next(iter(runner.compilation_config.static_forward_context.values())).kv_cache
        with mock.patch.object(runner, "commit", lambda *_: cache[0, 0, 0].add_(1)):
            drive(llm, [Job([1, 2, 3])])

    with pytest.raises(EngineError, match="wrote to the pages"):
        roomy.call(drive_badly)


def first_tree_and_its_logits(llm, prompt, width):
    state, seen = runner_of(llm).model_state, []
    compute = state.compute_sample_logits

    def keep(hidden_states):
        seen.append(compute(hidden_states))
        return seen[-1].clone()

    with mock.patch.object(state, "compute_sample_logits", keep):
        (answer,) = drive(llm, [Job(prompt, {"max_tokens": 4})], width=width).answers
    return answer.tokens[0], answer.steps[0], seen[1].cpu()


def test_each_node_has_the_logits_of_its_own_path_at_any_budget(roomy):
    oracle, lengths = qwen.miniature().oracle(), []
    (prompt,) = qwen.prompts([21], seed=2)
    for width in (1, 2, 4, 8, 16, 32, 64):
        root, step, logits = roomy.call(first_tree_and_its_logits, prompt, width)
        texts = [[*prompt, root]]
        for parent, token in zip(step["parents"], step["tokens"], strict=True):
            texts.append([*texts[parent], token])
        padded = torch.tensor([(text + [0] * DEPTH)[: len(texts[0]) + DEPTH] for text in texts])
        ends = [len(text) - 1 for text in texts]
        expected = oracle(padded).logits[range(width + 1), ends]
        torch.testing.assert_close(logits, expected, atol=2e-4, rtol=0)
        lengths.append(len(step["path"]))
    assert len(set(step["tokens"])) < width, "one token must hang under two parents"
    assert lengths == sorted(lengths)
    assert lengths[0] < lengths[-1]


def tie(logits):
    return torch.zeros_like(logits)


def one_choice(logits):
    return logits.masked_fill(logits < logits.amax(1, keepdim=True), -torch.inf)


def nan_from_depth_three(logits):
    logits.unflatten(0, (-1, DEPTH))[:, 2:] = torch.nan
    return logits


def nan_in_places(logits):
    logits[:, ::3] = torch.nan
    return logits


def infinite(logits):
    return logits.masked_fill(logits == logits.amax(1, keepdim=True), torch.inf)


@pytest.mark.parametrize(
    ("spoil", "num_nodes", "max_depth"),
    [
        (tie, BUDGET, 1),
        (one_choice, DEPTH, DEPTH),
        (nan_from_depth_three, BUDGET, 2),
        (nan_in_places, BUDGET, DEPTH),
        (infinite, None, DEPTH),
        (lambda logits: torch.full_like(logits, -torch.inf), 0, 0),
        (lambda logits: torch.full_like(logits, torch.nan), 0, 0),
    ],
)
def test_degenerate_scores_give_a_valid_tree(plain, roomy, spoil, num_nodes, max_depth):
    params = [{"max_tokens": 12}, {"max_tokens": 12, "temperature": 1.0, "seed": 1}]
    jobs = list(map(Job, qwen.prompts([5, 20]), params))

    def drive_spoilt(llm):
        processor = runner_of(llm).speculator.model.logits_processor
        forward = processor.forward
        with mock.patch.object(processor, "forward", lambda *a, **k: spoil(forward(*a, **k))):
            return drive(llm, jobs, width=BUDGET).answers

    answers = roomy.call(drive_spoilt)
    assert_same(answers, answers_of(plain, jobs))
    assert_valid_trees(answers, max_depth)
    if num_nodes is not None:
        sizes = {len(step["tokens"]) for answer in answers for step in answer.steps}
        assert (sizes or {0}) == {num_nodes}


@pytest.mark.parametrize("width", [1, 3, DEPTH])
def test_a_budget_within_the_drafters_depth_is_exact(plain, roomy, width):
    jobs = [Job(prompt) for prompt in qwen.prompts([3, 17, 40])]
    answers = run(roomy, jobs, width=width).answers
    assert_same(answers, answers_of(plain, jobs))
    assert_valid_trees(answers, width)
    assert all(answer.num_accepted for answer in answers)


def test_a_cache_hit_changes_neither_text_nor_acceptance(plain, roomy):
    prompt, reply = qwen.prompts([4 * PAGE, 5])
    turn = [Job(prompt, LONG)]
    (cold,) = run(roomy, turn, width=BUDGET).answers
    # This hits the pages that the trees of the first turn were compacted into.
    next_turn = [Job(prompt + cold.tokens + reply, LONG)]
    (next_warm,) = run(roomy, next_turn, width=BUDGET, warm=True).answers
    (warm,) = run(roomy, turn, width=BUDGET, warm=True).answers
    (next_cold,) = run(roomy, next_turn, width=BUDGET).answers

    answers = [cold, warm, next_cold, next_warm]
    assert_same(answers, answers_of(plain, turn * 2 + next_turn * 2))
    assert_side_branches_accepted(answers)
    # All whole pages, but for those with a prompt's or an answer's last token.
    assert [answer.output.num_cached_tokens for answer in answers] == [0, 3 * PAGE, 0, 6 * PAGE]
    assert warm.lengths == cold.lengths
    assert next_warm.lengths == next_cold.lengths


@pytest.mark.parametrize(("name", "width"), [("roomy", 2 * PAGE + 3), ("narrow", None)])
def test_requests_that_join_on_a_shared_prefix_leave_its_pages_alone(plain, rig, name, width):
    prefix, *tails = qwen.prompts([2 * PAGE, 3, 0, 1, 2, PAGE - 2, PAGE - 1, PAGE, 31, 32])
    jobs = [Job(prefix + tail, arrives=3 * (index > 0)) for index, tail in enumerate(tails)]
    answers = run(rig(name), jobs, width=width).answers
    assert_same(answers, answers_of(plain, jobs))
    assert all(answer.output.num_cached_tokens >= PAGE for answer in answers[1:])
    # A drafter with no page for its block would still be exact, but would draft other trees.
    for job, answer in zip(jobs[::2], answers[::2], strict=True):
        (alone,) = run(rig(name), [Job(job.prompt)], width=width).answers
        assert answer.steps[0]["tokens"] == alone.steps[0]["tokens"]
        assert answer.lengths_within(32) == alone.lengths_within(32)
    assert sum(answer.num_accepted for answer in answers) > 0
