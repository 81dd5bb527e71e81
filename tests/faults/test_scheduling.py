"""The scheduler's edges, with its steps overlapped and not."""

import pytest

from tests.engines import assert_same, assert_side_branches_accepted
from tests.faults.rigs import BUDGET, DEPTH, MAX_MODEL_LEN
from tests.faults.traffic import PAGE, Job, answers_of, assert_exact, assert_valid_trees, run
from vllm_ddtree._harness.miniatures import qwen

pytestmark = pytest.mark.slow

SHORT = {"max_tokens": 12}
SCHEMA = {
    "type": "array",
    "items": {"enum": ["et", "te", "e t", "tee", "t"]},
    "minItems": 12,
}


@pytest.fixture(params=["tight", "tight_sync"])
def tight(rig, request):
    return rig(request.param)


def run_exactly(plain, engine, jobs, **options):
    found = run(engine, jobs, **options)
    assert_same(found.answers, answers_of(plain, jobs))
    assert_valid_trees(found.answers, DEPTH)
    assert_side_branches_accepted(found.answers)
    return found


@pytest.mark.parametrize("company", ["alone", "at once", "beside trees"])
def test_a_prompt_of_a_trees_size_is_not_a_tree(plain, tight, company):
    # The last takes a whole step of 64 rows, then a chunk of a tree's size.
    lengths = [1, BUDGET, BUDGET + 1, BUDGET + 2, DEPTH + 1, 64 + BUDGET + 1]
    gap = {"alone": 14, "at once": 0, "beside trees": 2}[company]
    params = SHORT | {"prompt_logprobs": 0}
    jobs = [Job(prompt, params, gap * i) for i, prompt in enumerate(qwen.prompts(lengths))]
    found = run_exactly(plain, tight, jobs)
    for answer, expected in zip(found.answers, answers_of(plain, jobs), strict=True):
        assert_logprobs_close(answer.output.prompt_logprobs, expected.output.prompt_logprobs)
    mixed = [b for b in found.batches if {bool(one.num_nodes) for one in b} == {True, False}]
    assert bool(mixed) == (company != "alone")


def test_an_uncached_tail_of_a_trees_size_is_not_a_tree(plain, tight):
    prefix, tail = qwen.prompts([2 * PAGE, BUDGET + 1])
    found = run_exactly(plain, tight, [Job([*prefix, 7]), Job(prefix + tail, arrives=3)])
    first = next(one for one in found.slices if one.job == 1)
    assert (first.num_rows, first.num_nodes) == (BUDGET + 1, 0)


def test_long_prompts_are_chunked_among_trees_that_are_cut_short(plain, tight):
    prompts = qwen.prompts([5, 6, 7, 8, 63, 64, 65, 200])
    arrivals = [0, 0, 0, 0, 2, 4, 6, 8]
    jobs = [Job(p, {"max_tokens": 16}, at) for p, at in zip(prompts, arrivals, strict=True)]
    found = run_exactly(plain, tight, jobs)
    assert any(0 < one.num_nodes < BUDGET for one in found.slices)
    assert all(one.num_rows == one.num_nodes + 1 for one in found.slices if one.num_nodes)
    assert sum(one.job == 7 and not one.num_nodes for one in found.slices) >= 4


@pytest.mark.parametrize("num_reqs", [3, 5])
def test_trees_follow_their_requests_when_rows_move(plain, roomy, tight, num_reqs):
    jobs = [Job(prompt) for prompt in qwen.prompts(range(4, 5 + num_reqs))]
    jobs[num_reqs // 2].params, jobs[-1].arrives = {"max_tokens": 4}, 6
    run_exactly(plain, tight, jobs)
    together = run(roomy, jobs, width=BUDGET).answers
    for job, answer in zip(jobs, together, strict=True):
        (alone,) = run(roomy, [Job(job.prompt, job.params)], width=BUDGET).answers
        assert answer.lengths_within(len(answer.tokens)) == alone.lengths_within(len(alone.tokens))


def test_the_placeholders_of_a_cached_prompt_are_never_accepted(plain, tight):
    (prompt,) = qwen.prompts([2 * PAGE + 1])
    # A placeholder row holds token 0, and the slot's last tenant left a tree that would fit.
    zeros = SHORT | {"logit_bias": {0: 100.0}}
    jobs = [Job(prompt, {"max_tokens": 48}), Job(prompt, SHORT, 3, aborts_after=1)]
    jobs += [Job(prompt, SHORT, 5), Job(prompt, zeros, 5)]
    found = run(tight, jobs)
    assert_exact(found.answers, answers_of(plain, jobs))
    assert {one.job for one in found.slices if one.is_new and one.num_nodes} == {1, 2, 3}
    assert [len(tokens) for tokens in found.first_emitted[2:]] == [1, 1]
    assert_side_branches_accepted(found.finished)


def test_preempted_requests_resume_with_their_grammars(plain, tight):
    prompts = qwen.prompts(range(70, 76))
    params = [{"max_tokens": 64} | ({"json": SCHEMA} if i % 2 else {}) for i in range(6)]
    found = run_exactly(plain, tight, list(map(Job, prompts, params)))
    starts = [one.job for one in found.slices if one.is_new]
    resumed = {job for job in starts if starts.count(job) > 1}
    assert {job % 2 for job in resumed} == {0, 1}


def assert_logprobs_close(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        values = [{token: e.logprob for token, e in (x or {}).items()} for x in (ours, theirs)]
        assert values[0] == pytest.approx(values[1], abs=1e-4)


@pytest.mark.parametrize("name", ["tight", "tight_sync", "narrow"])
def test_every_distance_from_max_model_len_is_exact(plain, rig, name):
    limit = MAX_MODEL_LEN[name]
    text, *shorts = qwen.prompts([limit] + [4] * 6)
    params = {"ignore_eos": True, "logprobs": 2}
    lengths = range(limit - BUDGET - 2, limit)
    jobs = [Job(text[:length], params, 4 * i) for i, length in enumerate(lengths)]
    jobs += [Job(prompt, params, 12 * i) for i, prompt in enumerate(shorts)]
    answers, expected = run(rig(name), jobs).answers, answers_of(plain, jobs, limit)
    assert_same(answers, expected)
    assert [len(a.tokens) for a in answers[: len(lengths)]] == [limit - n for n in lengths]
    for answer, plainly in zip(answers, expected, strict=True):
        assert_logprobs_close(answer.output.outputs[0].logprobs, plainly.output.outputs[0].logprobs)
    assert sum(answer.num_accepted for answer in answers[: len(lengths)]) > 0


@pytest.mark.parametrize("age", [1, 2, 3])
def test_a_request_inherits_nothing_from_the_aborted_one_whose_id_it_takes(plain, tight, age):
    doomed, heir = qwen.prompts([20, 9])
    jobs = [Job(doomed, {"temperature": 1.0, "seed": 3}, aborts_after=age, name="same")]
    jobs += [Job(heir, arrives=age, name="same")]
    found = run(tight, jobs)
    assert_exact(found.answers, answers_of(plain, jobs))
    (answer,), (alone,) = found.finished, run(tight, [Job(heir)]).answers
    assert [step["tokens"] for step in answer.steps] == [step["tokens"] for step in alone.steps]
    assert_side_branches_accepted([answer])


def test_every_way_of_ending_gives_all_pages_back(plain, rig):
    endings = [{"stop_token_ids": [260]}, {"max_tokens": 9}, {"stop": ["te"]}, {}]
    endings += [{"logit_bias": {qwen.kimi.TOKEN_IDS["[EOS]"]: 22.0}}]
    jobs = [
        Job(prompt, {"max_tokens": 16} | endings[i % 5], i, 1 + i % 7 if i % 5 == 3 else None)
        for i, prompt in enumerate(qwen.prompts(1 + i % 37 for i in range(200)))
    ]
    found = run(rig("wide"), jobs, width=2 * PAGE + 3)  # which checks the pages and the slots
    assert_exact(found.answers, answers_of(plain, jobs))
    ends = {(a.finish_reason, a.output.outputs[0].stop_reason) for a in found.finished}
    assert ends == {("stop", 260), ("stop", "te"), ("stop", None), ("length", None)}
    assert len(found.finished) < len(jobs)
    assert_side_branches_accepted(found.finished)
