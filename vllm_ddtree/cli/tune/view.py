"""What `tune` says, shows and draws."""

import json
import shlex
from pathlib import Path
from typing import Any

from rich.console import Console

from vllm_ddtree.cli import display, plots
from vllm_ddtree.cli.tune.replay import Forecast

# Below this many tokens a step at the widest budget, the drafter is at fault, not the cost.
_POOR_ACCEPTANCE = 1.3
_BAR_WIDTH = 20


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


def plot(forecast: Forecast, title: str, path: Path) -> None:
    figure, (left, right) = plots.new_figure(2, 5, title)
    budgets = range(1, len(forecast.acceptance))
    timed = [budget for budget in forecast.step_ms if budget]
    left.plot(budgets, forecast.acceptance[1:])
    left.set(ylabel="tokens a step")
    right.plot(budgets, [forecast.speed(budget) for budget in budgets], label="predicted")
    right.plot(timed, [forecast.speed(budget) for budget in timed], "C0o", label="step timed")
    right.axhline(forecast.speed(0), color="grey", linestyle="--", label="no draft")
    if best := forecast.best:
        right.plot(best, forecast.speed(best), "C1*", markersize=16, label=f"best: {best}")
    right.set(ylabel="tokens/s while decoding")
    right.legend(frameon=False)
    for panel in (left, right):
        panel.set_xscale("log", base=2)
        panel.set_xticks(timed, map(str, timed))
        panel.minorticks_off()
        panel.margins(y=0.1)
        panel.set(xlabel="budget", ylim=(0, None))
    plots.save(figure, path)
