"""Each family of recurrent layers, against transformers and plain vLLM."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch

from tests.engines import assert_same, assert_side_branches_accepted, ddtree, runner_of
from tests.families import hybrids
from tests.families.hybrids import assert_as_transformers
from tests.faults import rigs
from tests.faults.traffic import Job, drive, run
from vllm_ddtree._harness.miniatures import qwen

pytestmark = pytest.mark.slow

BUDGET = 31
PROMPTS = qwen.prompts([1, 7, BUDGET + 1, 150])
PATH = (2, 3, 7, 8, 19, 30)  # planted nodes: not the first rows, and in two blocks of the kernel
SETTINGS = {"num_pages": 2048, "max_num_seqs": 4, "language_model_only": True}


def jobs_for(prompts, answers=None, **params):
    """They arrive one by one. With `answers`, every other one gets its own planted on `PATH`."""
    return [
        Job(
            prompt,
            {"logprobs": 0, "max_tokens": 48} | params,
            arrives=2 * index,
            plan=(answers[index].tokens, PATH) if answers and index % 2 else None,
        )
        for index, prompt in enumerate(prompts)
    ]


@pytest.fixture(scope="module", params=hybrids.FAMILIES)
def pair(request):
    return hybrids.miniature(request.param)


@pytest.fixture(scope="module")
def plain(pair):
    """Greedy answers, and seeded ones."""
    with rigs.start(pair, None, **SETTINGS) as engine:
        samplings = {}, {"temperature": 1.0, "seed": 5}
        return [run(engine, jobs_for(PROMPTS, **one), audit=False).answers for one in samplings]


@pytest.fixture(scope="module")
def trees(pair):
    with rigs.start(pair, ddtree(pair.drafter, BUDGET), **SETTINGS) as engine:
        yield engine


def test_plain_decoding_gives_the_tokens_of_transformers(pair, plain):
    assert_as_transformers(pair.oracle(), PROMPTS, plain[0])


def test_greedy_trees_give_the_tokens_of_transformers(pair, plain, trees):
    answers = run(trees, jobs_for(PROMPTS, plain[0]), audit=False).answers
    assert_same(answers, plain[0])
    assert_as_transformers(pair.oracle(), PROMPTS, answers)
    assert_side_branches_accepted(answers)
    assert answers[1].steps[1]["path"] == list(PATH)


def test_seeded_trees_give_the_tokens_of_plain_vllm(plain, trees):
    answers = run(trees, jobs_for(PROMPTS, temperature=1.0, seed=5), audit=False).answers
    assert_same(answers, plain[1])
    assert_side_branches_accepted(answers)


def test_check_counts_the_records_that_the_engine_holds(trees):
    def counted_and_held(llm):
        from vllm_ddtree.spec_decode.startup.footprint import added_memory

        counted = added_memory(llm.llm_engine.vllm_config)["records of recurrent layers"]
        return counted, [layer.record.nbytes for layer in runner_of(llm).recurrent_layers.values()]

    counted, held = trees.call(counted_and_held)
    assert (counted, len(held)) == (sum(held), 2)


@contextmanager
def in_row_order(part):
    """Takes the parents, or one of the caches, as if a tree's rows were a chain."""
    from vllm_ddtree.spec_decode.commit import recurrent as committing
    from vllm_ddtree.spec_decode.verify import recurrent as verifying

    right_verify, right_commit = verifying.verify, committing.commit

    def verify(*args, backend):
        *others, parent_rows, ancestors = args
        chain = torch.arange(len(parent_rows)).int() - 1
        right_verify(*others, chain, torch.full_like(ancestors, -1), backend=backend)

    def commit(table, starts, lengths, rows, counts, backend):
        layers = [layer for layer, *_ in table.members]
        caches = [x for one in layers for x in (one.windows, one.states) if x is not None]
        used = table.members[0][2].new_tensor(
            sorted({block for *_, blocks in table.members for block in blocks.unique().tolist()})
        )
        before = [cache[used] for cache in caches]
        right_commit(table, starts, lengths, torch.arange(len(rows)).int(), counts, backend=backend)
        wrong = [getattr(layer, part)[used] for layer in layers]
        for cache, saved in zip(caches, before, strict=True):
            cache[used] = saved
        right_commit(table, starts, lengths, rows, counts, backend=backend)
        for layer, saved in zip(layers, wrong, strict=True):
            own = next(blocks for one, _, blocks in table.members if one is layer)[: len(lengths)]
            is_own = torch.isin(used, own)
            getattr(layer, part)[used[is_own]] = saved[is_own]

    where = (verifying, "verify", verify) if part == "parents" else (committing, "commit", commit)
    with mock.patch.object(*where):
        yield


@pytest.mark.parametrize("part", ["states", "windows", "parents"])
def test_taking_a_part_in_row_order_changes_the_tokens(pair, plain, trees, part):
    if part == "states" and pair is hybrids.miniature("lfm3"):
        pytest.skip("a short convolution has only its window")

    def drive_wrongly(llm, jobs):
        with in_row_order(part):
            return drive(llm, jobs, audit=False).answers

    answers = trees.call(drive_wrongly, jobs_for(PROMPTS, plain[0]))
    assert [answer.tokens for answer in answers] != [answer.tokens for answer in plain[0]]


def test_stock_dflash_runs_on_the_host(pair, plain):
    spec = {"method": "dflash", "model": str(pair.drafter), "num_speculative_tokens": 5}
    with rigs.start(pair, spec, **SETTINGS) as engine:
        answers = run(engine, jobs_for(PROMPTS), audit=False).answers
        metrics = engine.call(lambda llm: llm.get_metrics())
    assert_same(answers, plain[0])
    assert_as_transformers(pair.oracle(), PROMPTS, answers)
    assert next(m for m in metrics if m.name == "vllm:spec_decode_num_accepted_tokens").value > 0
