"""The work of `tune` inside its engine."""

from collections import defaultdict
from dataclasses import replace
from statistics import median
from typing import Any

from vllm_ddtree.cli.engines.driver import Session, run
from vllm_ddtree.cli.engines.workload import Workload, evenly_spaced
from vllm_ddtree.cli.errors import CommandError
from vllm_ddtree.cli.tune.forecast import Path, within_answer

_MIN_SAMPLES = 18
_MAX_PASSES = 64
_PROMPTS_A_PASS = 4
# A step counts as one at the asked load if its batch is this full.
_FULL_ENOUGH = 0.85


def timed_widths(llm: Any, concurrency: int) -> list[int]:
    """The rungs of the ladder that fit a step. No other width has a CUDA graph."""
    from vllm_ddtree.tree.budget import ladder

    spec = llm.llm_engine.vllm_config.speculative_config
    if spec.speculator_config.options.budget_policy != "adaptive":
        raise CommandError(
            "this engine cannot change its width, as the notice above says; compare budgets with "
            "`vllm-ddtree bench --variants plain ddtree-7 ddtree-15` instead"
        )
    rows = _max_rows(llm)
    most = rows // concurrency - 1
    if most < 1:
        raise CommandError(
            f"a step holds {rows} tokens, too few for {concurrency} trees; lower --concurrency"
        )
    return [width for width in ladder(spec.num_speculative_tokens) if width <= most]


def _max_rows(llm: Any) -> int:
    from vllm_ddtree.spec_decode.startup import graphs, support

    config = llm.llm_engine.vllm_config
    rows = graphs.max_step_tokens(config)
    return min(rows, graphs.max_recorded_rows(config)) if support.has_records(config) else rows


def record(llm: Any, workload: Workload, width: int) -> list[Path]:
    """What each decode step accepts of trees of this width."""
    from vllm_ddtree.spec_decode.observe.survey import cycling_widths

    batch = min(workload.concurrency, _max_rows(llm) // (width + 1))
    session = Session(llm, replace(workload, concurrency=batch))
    llm.collective_rpc("ddtree_trace", args=(True,))
    with cycling_widths(llm, [width]):
        replies = session.finish().replies
    steps = defaultdict(list)
    for step in max(llm.collective_rpc("ddtree_trace", args=(False,)), key=len):
        steps[step["request_id"]].append(step["path"])
    paths = [
        path
        for name, reply in zip(session.request_ids, replies, strict=True)
        for path in within_answer(steps[name][1:], len(reply.tokens))
    ]
    if not paths:
        raise CommandError("every answer was one token long; raise --max-tokens, or change prompts")
    return paths


def time_steps(llm: Any, workload: Workload, widths: list[int]) -> dict[int, float]:
    """The median milliseconds of a step at each width."""
    from vllm_ddtree.spec_decode.observe.survey import cycling_widths

    count = max(_PROMPTS_A_PASS, workload.concurrency)
    workload = replace(workload, prompts=evenly_spaced(workload.prompts, count))
    full = range(round(_FULL_ENOUGH * workload.concurrency), workload.concurrency + 1)
    with cycling_widths(llm, widths) as cycle:
        run(llm, workload.warm_up())
        cycle.seconds.clear()
        for _ in range(_MAX_PASSES):
            # Answers that end together keep the batch full, and free of prefills.
            Session(llm, workload, ignore_eos=workload.concurrency > 1).finish()
            samples = {w: [s for size in full for s in cycle.seconds[size, w]] for w in widths}
            if min(map(len, samples.values())) >= _MIN_SAMPLES or not any(samples.values()):
                break
    if not all(samples.values()):
        raise CommandError(
            f"too few steps held {workload.concurrency} requests to time them; raise --max-tokens, "
            "or lower --concurrency if the KV cache cannot hold so many"
        )
    return {width: 1000 * median(seconds) for width, seconds in samples.items()}
