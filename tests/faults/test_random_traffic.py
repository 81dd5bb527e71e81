"""Random arrivals, lengths, aborts and shared prefixes, on a cache that forces preemption."""

import gc
import random
from collections import Counter

import psutil
import pytest
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from tests.faults import rigs
from tests.faults.traffic import Job, answers_of, assert_exact, drive, run
from vllm_ddtree._harness.miniatures import qwen

pytestmark = pytest.mark.slow

NUM_EXAMPLES = 12  # for each engine
STEMS = qwen.prompts([160] * 3, seed=5)
SAMPLING = [
    {},
    {"temperature": 1.0},
    {"temperature": 0.7, "top_k": 3},
    {"repetition_penalty": 1.2},
    {"stop": ["ttt"]},
    {"json": {"type": "array", "items": {"enum": ["et", "te"]}, "minItems": 20}},
]


@st.composite
def random_jobs(draw):
    stem = draw(st.sampled_from(STEMS))[: draw(st.integers(0, 10)) * 16]
    tail = draw(st.sampled_from([1, 2, 15, 16, 17]) | st.integers(1, 50))
    (tail,) = qwen.prompts([tail], seed=draw(st.integers(0, 3)))
    params = {"max_tokens": draw(st.integers(1, 48)), "seed": draw(st.integers(0, 9))}
    aborts_after = draw(st.integers(1, 12)) if draw(st.integers(0, 3)) == 3 else None
    params |= draw(st.sampled_from(SAMPLING))
    return Job(stem + tail, params, draw(st.integers(0, 10)), aborts_after)


@pytest.mark.parametrize("name", ["tight", "tight_sync", "wide"])
def test_each_request_equals_its_plain_run_and_all_pages_come_back(plain, rig, name):
    engine, seen = rig(name), Counter()

    @seed(name)
    @settings(
        max_examples=NUM_EXAMPLES,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(st.lists(random_jobs(), min_size=6, max_size=10))
    def check(jobs):
        found = run(engine, jobs)  # which checks the pages
        assert_exact(found.answers, answers_of(plain, jobs, rigs.MAX_MODEL_LEN[name]))
        for job, answer in zip(jobs, found.answers, strict=True):
            assert job.aborts_after or answer.finish_reason
        seen["preemptions"] += found.num_preemptions
        seen["aborts"] += len(jobs) - len(found.finished)
        seen["cache hits"] += sum(answer.output.num_cached_tokens for answer in found.finished)
        seen["side branches"] += sum(answer.num_off_spine for answer in found.finished)

    check()
    assert all(seen.values()), seen


def one_round(llm, index):
    """Returns the steps taken, the acceptance length, and what the process holds afterwards."""
    generator = random.Random(index)
    prompts = qwen.prompts([generator.randint(1, 100) for _ in range(80)], seed=index)
    jobs = [
        Job(prompt, {"temperature": 1.0, "max_tokens": generator.randint(1, 100)}, 25 * i)
        for i, prompt in enumerate(prompts)
    ]
    found = drive(llm, jobs, warm=True, audit=False)
    lengths = [length for answer in found.answers for length in answer.lengths]
    num_steps, acceptance = len(found.batches), sum(lengths) / len(lengths)
    del found, jobs, prompts
    llm.llm_engine.do_log_stats()  # vLLM keeps a list for each step since its last log line
    gc.collect()
    return num_steps, acceptance, len(gc.get_objects()), psutil.Process().memory_info().rss


@pytest.mark.extended
def test_memory_and_acceptance_stay_level_over_twenty_thousand_steps(rig):
    rounds = []
    while sum(num_steps for num_steps, *_ in rounds) < 20_000:
        rounds.append(rig("tight").call(one_round, len(rounds)))
    _, acceptance, num_objects, rss = zip(*rounds, strict=True)
    assert min(acceptance) > max(1.5, 0.85 * max(acceptance))
    # One object kept for each request would show as about a thousand.
    assert num_objects[-1] - num_objects[2] < 300
    assert rss[-1] - rss[2] < 16 * 2**20
