"""Engine settings, each built to provoke many faults at once, and a transformers oracle."""

import torch

from tests.engines import Engine, ddtree
from tests.faults.traffic import PAGE
from vllm_ddtree._harness.miniatures import qwen

DEPTH = 7
BUDGET = 16
# The limit is inside a page in the tight engines, and at a page's end in the narrow one.
MAX_MODEL_LEN = {"tight": 216, "tight_sync": 216, "wide": 216, "narrow": 128}
_PAGE_BYTES = PAGE * 4 * 512  # three target layers and the drafter's, in float32


def start(pair, spec, num_pages=128, **arguments):
    return Engine(
        pair.target,
        spec,
        block_size=PAGE,
        kv_cache_memory_bytes=num_pages * _PAGE_BYTES,
        structured_outputs_config={"backend": "xgrammar", "disable_any_whitespace": True},
        **arguments,
    )


def plain():
    return start(qwen.miniature(), None, num_pages=1024, max_num_seqs=64)


def roomy():
    """Nothing is cut short or preempted. Any smaller budget is a prefix of its trees."""
    pair = qwen.miniature()
    return start(pair, ddtree(pair.drafter, 64))


def tight(budget=BUDGET, async_scheduling=True, **options):
    pair = qwen.miniature()
    return start(
        pair,
        ddtree(pair.drafter, budget, **options),
        num_pages=20,
        max_model_len=MAX_MODEL_LEN["tight"],
        max_num_seqs=5,
        max_num_batched_tokens=64,
        async_scheduling=async_scheduling,
    )


def tight_sync():
    return tight(async_scheduling=False)


def wide():
    """The default options, and trees of more than two pages."""
    return tight(2 * PAGE + 3, budget_policy="adaptive", context_lookup=True)


def narrow():
    """The drafter's block of 16 is far wider than its trees."""
    pair = qwen.miniature(block_size=16)
    return start(pair, ddtree(pair.drafter, 2), max_model_len=MAX_MODEL_LEN["narrow"])


def assert_greedy(oracle, jobs, answers):
    for job, answer in zip(jobs, answers, strict=True):
        logits = oracle(torch.tensor([job.prompt + answer.tokens])).logits[0]
        assert answer.tokens == logits[len(job.prompt) - 1 : -1].argmax(1).tolist()
        assert len(answer.tokens) == job.params.get("max_tokens", 32)
