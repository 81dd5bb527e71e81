"""The work of `tune` inside its engine."""

from dataclasses import replace
from statistics import median
from typing import Any

from vllm_ddtree.cli.engines.driver import Session, run
from vllm_ddtree.cli.engines.workload import Workload, evenly_spaced
from vllm_ddtree.cli.errors import CommandError
from vllm_ddtree.cli.tune.replay import Paths, accepted_path

_MIN_SAMPLES = 18
_MAX_PASSES = 64
_PROMPTS_A_PASS = 4
# A step counts as one at the asked load if its batch is this full.
_FULL_ENOUGH = 0.85


def timed_widths(llm: Any, concurrency: int) -> list[int]:
    """The rungs of the ladder that fit a step. No other width has a CUDA graph."""
    from vllm_ddtree.spec_decode.startup import graphs, support
    from vllm_ddtree.tree.budget import ladder

    config = llm.llm_engine.vllm_config
    spec = config.speculative_config
    if spec.speculator_config.options.budget_policy != "adaptive":
        raise CommandError(
            "this engine cannot change its width, as the notice above says; compare budgets with "
            "`vllm-ddtree bench --variants plain ddtree-7 ddtree-15` instead"
        )
    rows = graphs.max_step_tokens(config)
    if support.has_records(config):
        rows = min(rows, graphs.max_recorded_rows(config))
    most = rows // concurrency - 1
    if most < 1:
        raise CommandError(
            f"a step holds {rows} tokens, too few for {concurrency} trees; lower --concurrency"
        )
    return [width for width in ladder(spec.num_speculative_tokens) if width <= most]


def record(llm: Any, workload: Workload) -> list[Paths]:
    from vllm_ddtree.spec_decode.observe.survey import recording_trees

    session = Session(llm, workload)
    with recording_trees(llm) as trees:
        replies = session.finish().replies
    answers: list[Paths] = []
    for name, length, reply in zip(
        session.request_ids, session.prompt_lengths, replies, strict=True
    ):
        counts = range(1, len(reply.tokens))
        answers.append([accepted_path(*trees[name, length + n], reply.tokens[n:]) for n in counts])
    if not any(answers):
        raise CommandError("every answer was one token long; raise --max-tokens, or change prompts")
    return answers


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
