"""Holds the estimates by which `vllm-ddtree tune` picks its finalists against real engines.

python -m benchmarks.tuning [FOLDER]
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from statistics import median

from benchmarks.contest import Contest, Record
from benchmarks.speed import mixed, read_sets
from vllm_ddtree.cli import options
from vllm_ddtree.cli.engines import configs
from vllm_ddtree.cli.engines.machine import choose_platform
from vllm_ddtree.cli.engines.workload import Workload
from vllm_ddtree.cli.errors import CommandError
from vllm_ddtree.cli.prompts.builtin import PROMPTS
from vllm_ddtree.cli.tune.command import survey


def compare(args: argparse.Namespace, contest: Contest) -> None:
    model, base = options.models(args, "--max-budget")
    prompts = mixed(read_sets(args.folder, "eval-", PROMPTS), args.num_prompts)
    workload = Workload(prompts, max_tokens=args.max_tokens)
    arguments = options.engine_arguments(args, max_model_len=2048, kv_cache_memory_bytes=2**28)
    wide = configs.trees(base, args.max_budget, budget_policy="adaptive")
    choose_platform()
    forecast, setting = survey(arguments | {"speculative_config": wide}, workload)

    ranked = forecast.ranking
    budgets = {f"budget {budget}": budget for budget in sorted(ranked[: args.rivals])}
    fixed = {name: configs.trees(base, n, budget_policy="fixed") for name, n in budgets.items()}
    contest.start({name: arguments | {"speculative_config": c} for name, c in fixed.items()})
    contest.first_pass(list(budgets), workload.warm_up())
    scores = contest.play(list(budgets), {"mixed": workload}, args.rounds)

    fastest = max(scores.values(), key=lambda score: median(score.speeds()))
    rows = [["Budget", "Predicted tokens a step", "Measured", "Tokens/s", "Over the fastest"]]
    for name, budget in budgets.items():
        score = scores[name]
        row = [f"{budget} (chosen)" if budget == ranked[0] else str(budget)]
        row += [f"{forecast.acceptance[budget]:.3f}", f"{score.acceptance():.3f}"]
        rows.append([*row, f"{median(score.speeds()):.1f}", f"{score.over(fastest):.3f}"])
    title = f"tune: {model} on {setting['device']}, {setting['dtype']}"
    Record(args.json, setting).table(title, rows, {n: s.as_json() for n, s in scores.items()})


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help="holds eval-*.jsonl")
    parser.add_argument("--json", type=options.new_file, metavar="FILE", help="write here too")
    sizes = {"rounds": 5, "rivals": 4, "num-prompts": 6, "max-tokens": 128, "max-budget": 63}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=options.positive, default=default, help=str(default))
    options.add_engine_arguments(parser)
    contest = Contest()
    try:
        compare(parser.parse_args(argv), contest)
    except CommandError as error:
        sys.exit(f"error: {error}")
    finally:
        contest.keep_only([])


if __name__ == "__main__":
    main()
