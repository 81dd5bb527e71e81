"""Record one run, replay every budget from it, and print the speculative config to use."""

import argparse
import json
import shlex
from dataclasses import replace
from typing import Any

from rich.console import Console

from vllm_ddtree.cli import display, driver, options, plots, replay, tune_driver
from vllm_ddtree.cli.engine import Engine
from vllm_ddtree.cli.machine import choose_platform
from vllm_ddtree.cli.replay import Forecast
from vllm_ddtree.cli.variants import speculative_config
from vllm_ddtree.cli.workload import Workload

FORMAT_VERSION = 1
# Trees do not depend on the load, so they are recorded in batches.
_RECORDING_BATCH = 16
# Below this many tokens a step at the widest budget, the drafter is at fault, not the cost.
_POOR_ACCEPTANCE = 1.3
_BAR_WIDTH = 20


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
            setting = engine.call(driver.describe)
            widths = engine.call(tune_driver.timed_widths, workload.concurrency)
            stages.begin(f"Recording a tree at each token of {count} answers")
            answers = engine.call(tune_driver.record, replace(workload, concurrency=batch))
            stages.begin(f"Timing steps at {len(widths)} widths")
            step_ms = engine.call(tune_driver.time_steps, workload, widths)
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
        show(display.output(), title, forecast, config, args.max_budget)
    if args.plot:
        plots.plot_forecast(forecast, title, args.plot)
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
    return {"speculative_config": config, "verdict": verdict(forecast), "budgets": budgets}


def verdict(forecast: Forecast) -> str:
    budget = forecast.fastest_tree
    if forecast.best:
        return f"A budget of {budget} should decode {forecast.gain(budget):.2f} times as fast."
    if forecast.acceptance[-1] < _POOR_ACCEPTANCE:
        return (
            "Speculation will not pay here: the drafter is rarely right, and even a tree of "
            f"{len(forecast.acceptance) - 1} gives {forecast.acceptance[-1]:.2f} tokens a step. "
            "Check that it was trained for this target and for prompts like these."
        )
    advice = "It may pay at a lower concurrency."
    if forecast.concurrency == 1:
        advice = "This target is too cheap beside its drafter, or this device has no spare compute."
    return (
        f"Speculation will not pay here: at the best budget, {budget}, a step gives "
        f"{forecast.acceptance[budget]:.2f} tokens but costs "
        f"{forecast.cost(budget) / forecast.cost(0):.2f} times a step with no draft. {advice}"
    )


def show(
    console: Console, title: str, forecast: Forecast, config: dict[str, Any] | None, limit: int
) -> None:
    console.print(title, style="bold")
    table = display.table(None, "budget", "tokens a step", "ms a step", "tokens/s", "speed-up", "")
    table.columns[-1].justify = "left"
    fastest = max(map(forecast.speed, forecast.step_ms))
    for budget in sorted(forecast.step_ms):
        table.add_row(
            str(budget or "no draft"),
            f"{forecast.acceptance[budget]:.2f}",
            f"{forecast.cost(budget):.2f}",
            f"{forecast.speed(budget):.1f}",
            f"{forecast.gain(budget):.2f}x",
            "━" * round(_BAR_WIDTH * forecast.speed(budget) / fastest),
            style="bold green" if budget == (forecast.best or 0) else None,
        )
    console.print(table)
    console.print(verdict(forecast))
    if config is not None:
        if forecast.best == limit:
            console.print("That is the widest that was tried; a higher --max-budget may do better.")
        console.print("The adaptive policy narrows it under load. Give this to `vllm serve`:\n")
        flag = f"  --speculative-config {shlex.quote(json.dumps(config))}"
        console.print(flag, style="bold", soft_wrap=True)
