"""How the tree's part of a step grows beside attention, at ten times the context and the batch.

    python -m benchmarks.scaling [--context 256] [--batch 2] [--target T --drafter D]

The tree's part is ranking the drafter's logits, recycling, scoring and growing, layout, the walk
and the commit. Attention is the target's layers on the same steps. Exits with 1 if the tree's part
grows faster. Runs on one rank, eagerly, on the miniature pair unless another is named.
"""

import argparse
import statistics
import sys

from vllm_ddtree._harness.engine import ChildEngine, runner_of
from vllm_ddtree._harness.miniatures import qwen
from vllm_ddtree._harness.settings import ddtree, set_environment

SCALE = 10
NUM_STEPS = 12
ATTENTION = "attention"
TREE = ("rank", "recycle", "grow", "layout", "walk", "commit")


def time_steps(llm, context: int, batch: int) -> list[dict[str, float]]:
    """Seconds by part, for steps in which every request verifies a tree."""
    from vllm import SamplingParams

    from vllm_ddtree.spec_decode.observe import timing

    engine, layers = llm.llm_engine, runner_of(llm).tree_layers().values()
    attention = [(ATTENTION, layer.impl, "forward") for layer in layers]
    params = SamplingParams(temperature=0, max_tokens=None, ignore_eos=True, detokenize=False)
    waiting = set(map(str, range(batch)))
    for name, prompt in zip(sorted(waiting), qwen.prompts([context] * batch), strict=True):
        engine.add_request(name, {"prompt_token_ids": prompt}, params)
    names = list(waiting)
    while waiting:
        waiting -= {output.request_id for output in engine.step()}
    llm.collective_rpc(timing.start_breakdown, args=(attention,))
    for _ in range(1 + NUM_STEPS):  # the first began before the timer did
        if len(engine.step()) != batch:
            raise RuntimeError("a request ended or was preempted; raise --kv-cache-gib")
    (steps,) = llm.collective_rpc(timing.stop_breakdown)
    engine.abort_request(names)
    engine.step()
    return steps


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--target")
    parser.add_argument("--drafter")
    parser.add_argument("--context", type=int, default=256, help="the usual one")
    parser.add_argument("--batch", type=int, default=2, help="the usual one")
    parser.add_argument("--budget", type=int, default=15)
    parser.add_argument("--dtype", default="auto")
    parser.add_argument(
        "--kv-cache-gib", type=float, help="by default 3, or 0.25 for the miniature"
    )
    args = parser.parse_args()
    if bool(args.target) != bool(args.drafter):
        parser.error("give both --target and --drafter, or neither for the miniature")
    set_environment()
    target = args.target or qwen.miniature().target
    spec = ddtree(args.drafter or qwen.miniature().drafter, args.budget, context_lookup=True)
    shapes = [(args.context * c, args.batch * b) for b in (1, SCALE) for c in (1, SCALE)]
    context, batch = shapes[-1]
    arguments = {
        "model": str(target),
        "speculative_config": spec,
        "dtype": args.dtype,
        "enforce_eager": True,
        "async_scheduling": False,
        "max_model_len": context + 1024,
        "max_num_seqs": batch,
        # Prompts advance together, so that none is far into its answer when timing starts.
        "max_num_batched_tokens": batch * 256,
        "long_prefill_token_threshold": 256,
        "kv_cache_memory_bytes": int((args.kv_cache_gib or (3 if args.target else 0.25)) * 2**30),
    }
    with ChildEngine(arguments) as engine:
        engine.call(time_steps, *shapes[0])  # warms up
        timings = [engine.call(time_steps, *shape) for shape in shapes]

    medians = [{part: statistics.median(s[part] for s in t) for part in t[0]} for t in timings]
    columns = ["context", "batch", *TREE, "tree", ATTENTION, "tree x", "attention x"]
    print("Microseconds a step, and growth over the first row")
    print("".join(f"{column:>12}" for column in columns))
    grows_faster = False
    for shape, median in zip(shapes, medians, strict=True):
        median["tree"] = sum(median[part] for part in TREE)
        growth = [median[part] / medians[0][part] for part in ("tree", ATTENTION)]
        cells = [*shape, *(round(1e6 * median[part]) for part in (*TREE, "tree", ATTENTION))]
        print("".join(f"{cell:>12}" for cell in (*cells, *(f"{g:.2f}" for g in growth))))
        grows_faster |= growth[0] > growth[1]
    print(f"The tree's part grows {'' if grows_faster else 'no '}faster than attention.")
    return int(grows_faster)


if __name__ == "__main__":
    sys.exit(main())
