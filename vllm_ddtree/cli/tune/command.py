"""Estimate every budget from one run, run the best few for real, and print the speculative config
of the fastest."""

import argparse
import json
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from vllm_ddtree.cli import display, options, plots
from vllm_ddtree.cli.engines import configs
from vllm_ddtree.cli.engines.drafter import identify
from vllm_ddtree.cli.engines.driver import describe
from vllm_ddtree.cli.engines.driver import run as run_workload
from vllm_ddtree.cli.engines.local import Engine
from vllm_ddtree.cli.engines.machine import choose_platform
from vllm_ddtree.cli.engines.workload import WAVES, Workload
from vllm_ddtree.cli.tune import driver, view
from vllm_ddtree.cli.tune.finals import Finals, Score
from vllm_ddtree.cli.tune.forecast import Forecast, acceptance

FORMAT_VERSION = 1
# Trees do not depend on the load, so they are recorded in batches.
_RECORDING_BATCH = 16
# Start-up's advice against a small budget, which here is only the widest to record.
_BUDGET_ADVICE = "counts the nodes of the whole tree"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--max-budget", type=options.positive, default=63, metavar="N", help="(default: 63)")
    add("--no-lookup", action="store_true", help="tune with context_lookup off")
    add(
        "--finalists",
        type=options.positive,
        default=2,
        metavar="N",
        help="budgets to run for real, beside the defaults (default: 2)",
    )
    add = options.add_prompt_arguments(parser).add_argument
    add(
        "--concurrency",
        type=options.positive,
        default=1,
        metavar="N",
        help="requests in flight; give the lowest that matters (default: 1)",
    )
    add("--temperature", type=options.temperature, default=0.0, metavar="T", help="(default: 0)")
    add("--repeats", type=options.positive, default=3, metavar="N", help="runs each (default: 3)")
    options.add_engine_arguments(parser)
    add = parser.add_argument_group("output").add_argument
    add("--json", action="store_true", help="print JSON, not a table")
    add("--plot", type=plots.plot_file, metavar="FILE", help="draw the curves: .png, .svg or .pdf")


def survey(arguments: dict[str, Any], workload: Workload) -> tuple[Forecast, dict[str, str]]:
    """The forecast for an engine with an adaptive budget, and what it ran on."""
    count = len(workload.prompts)
    batch = min(count, max(_RECORDING_BATCH, workload.concurrency))
    arguments = {"max_num_seqs": max(batch, workload.concurrency), **arguments}
    with display.progress(3) as stages:
        stages.begin(f"Loading {arguments['model']}")
        with Engine("ddtree", arguments, _BUDGET_ADVICE) as engine:
            setting = engine.call(describe)
            widths = engine.call(driver.timed_widths, workload.concurrency)
            stages.begin(f"Answering {count} prompts with trees of {widths[-1]}")
            paths = engine.call(driver.record, replace(workload, concurrency=batch), widths[-1])
            stages.begin(f"Timing steps at {len(widths)} widths")
            step_ms = engine.call(driver.time_steps, workload, widths)
    by_budget = [acceptance(paths, budget) for budget in range(widths[-1] + 1)]
    return Forecast(by_budget, step_ms, workload.concurrency), setting


def measure(
    arguments: dict[str, Any],
    workload: Workload,
    repeats: int,
    name: str,
    config: configs.Config | None,
) -> Score:
    arguments = {"max_num_seqs": workload.concurrency, **arguments, "speculative_config": config}
    workload, runs = replace(workload, waves=WAVES), []
    with display.progress(2 + repeats) as stages:
        stages.begin(f"{name}: loading")
        with Engine(name, arguments) as engine:
            engine.wait()
            stages.begin(f"{name}: warming up")
            engine.call(run_workload, workload.warm_up())
            for number in range(1, repeats + 1):
                stages.begin(f"{name}: run {number} of {repeats}")
                runs.append(engine.call(run_workload, workload))
    return Score.of(runs)


def run(args: argparse.Namespace) -> int:
    model, base = options.models(args, "--max-budget")
    if args.no_lookup:
        base = configs.with_options(base, configs.options_of(base) | {"context_lookup": False})
    prompts = options.prompts(args)
    workload = Workload(prompts, args.concurrency, args.temperature, args.max_tokens, args.raw)
    arguments = options.engine_arguments(args)
    widest = configs.trees(base, args.max_budget, budget_policy="adaptive")
    choose_platform()
    drafter = identify(arguments, base)
    forecast, setting = survey(arguments | {"speculative_config": widest}, workload)
    finals = Finals(base, drafter, partial(measure, arguments, workload, args.repeats))
    finals.play(forecast.ranking[: args.finalists], args.max_budget)
    title = (
        f"{model} on {setting['device']}, {setting['dtype']}\n"
        f"{drafter}, concurrency {args.concurrency}, temperature {args.temperature:g}"
    )
    if args.json:
        load = {"concurrency": args.concurrency, "temperature": args.temperature}
        about = {"format_version": FORMAT_VERSION, "model": model, **setting, **load}
        print(json.dumps(about | _as_json(forecast, finals), indent=1))
    else:
        view.show(display.output(), title, forecast, finals, args.max_budget)
    if args.plot:
        view.plot(forecast, finals, title, args.plot)
    return 0


def _as_json(forecast: Forecast, finals: Finals) -> dict[str, Any]:
    budgets = [
        {
            "budget": budget,
            "acceptance": tokens,
            "step_ms": forecast.cost(budget),
            "is_timed": budget in forecast.step_ms,
            "tokens_per_second": forecast.speed(budget),
        }
        for budget, tokens in enumerate(forecast.acceptance)
    ]
    return {
        "family": finals.drafter.family,
        "speculative_config": finals.config(finals.best),
        "verdict": view.verdict(forecast, finals),
        "budgets": budgets,
        "finalists": [
            {"speculative_config": finals.config(finalist), **asdict(score)}
            for finalist, score in finals.scores.items()
        ],
    }
