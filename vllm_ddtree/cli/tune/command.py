"""Record one run, replay every budget from it, and print the speculative config to use."""

import argparse
import json
from dataclasses import replace
from typing import Any

from vllm_ddtree.cli import display, options, plots
from vllm_ddtree.cli.engines.driver import describe
from vllm_ddtree.cli.engines.local import Engine
from vllm_ddtree.cli.engines.machine import choose_platform
from vllm_ddtree.cli.engines.variants import speculative_config
from vllm_ddtree.cli.engines.workload import Workload
from vllm_ddtree.cli.tune import driver, replay, view
from vllm_ddtree.cli.tune.replay import Forecast

FORMAT_VERSION = 1
# Trees do not depend on the load, so they are recorded in batches.
_RECORDING_BATCH = 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--max-budget", type=options.positive, default=63, metavar="N", help="(default: 63)")
    add("--no-lookup", action="store_true", help="tune with context_lookup off")
    add = options.add_prompt_arguments(parser).add_argument
    add(
        "--concurrency",
        type=options.positive,
        default=1,
        metavar="N",
        help="requests in flight; give the lowest that matters (default: 1)",
    )
    add("--temperature", type=options.temperature, default=0.0, metavar="T", help="(default: 0)")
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
        with Engine("ddtree", arguments) as engine:
            setting = engine.call(describe)
            widths = engine.call(driver.timed_widths, workload.concurrency)
            stages.begin(f"Recording a tree at each token of {count} answers")
            answers = engine.call(driver.record, replace(workload, concurrency=batch))
            stages.begin(f"Timing steps at {len(widths)} widths")
            step_ms = engine.call(driver.time_steps, workload, widths)
    acceptance = [replay.acceptance(answers, budget) for budget in range(widths[-1] + 1)]
    return Forecast(acceptance, step_ms, workload.concurrency), setting


def run(args: argparse.Namespace) -> int:
    model, drafter = options.models(args)
    kind = "no-lookup" if args.no_lookup else "ddtree"
    prompts = options.prompts(args)
    workload = Workload(prompts, args.concurrency, args.temperature, args.max_tokens, args.raw)
    arguments = options.engine_arguments(args)
    arguments["speculative_config"] = speculative_config(kind, args.max_budget, drafter)
    choose_platform()
    forecast, setting = survey(arguments, workload)
    config = speculative_config(kind, forecast.best, drafter) if forecast.best else None
    title = (
        f"{model} on {setting['device']}, {setting['dtype']}\n"
        f"concurrency {args.concurrency}, temperature {args.temperature:g}"
    )
    if args.json:
        load = {"concurrency": args.concurrency, "temperature": args.temperature}
        about = {"format_version": FORMAT_VERSION, "model": model, **setting, **load}
        print(json.dumps(about | _as_json(forecast, config), indent=1))
    else:
        view.show(display.output(), title, forecast, config, args.max_budget)
    if args.plot:
        view.plot(forecast, title, args.plot)
    return 0


def _as_json(forecast: Forecast, config: dict[str, Any] | None) -> dict[str, Any]:
    budgets = [
        {
            "budget": budget,
            "acceptance": acceptance,
            "step_ms": forecast.cost(budget),
            "is_timed": budget in forecast.step_ms,
            "tokens_per_second": forecast.speed(budget),
        }
        for budget, acceptance in enumerate(forecast.acceptance)
    ]
    return {"speculative_config": config, "verdict": view.verdict(forecast), "budgets": budgets}
