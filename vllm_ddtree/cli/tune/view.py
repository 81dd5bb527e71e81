"""What `tune` says, shows and draws."""

import json
import shlex
from pathlib import Path

from rich.console import Console
from rich.table import Table

from vllm_ddtree.cli import display, plots
from vllm_ddtree.cli.tune.finals import Finals
from vllm_ddtree.cli.tune.forecast import Forecast

# Below this many tokens a step at the widest budget, the guesses are at fault, not the cost.
_POOR_ACCEPTANCE = 1.3
_BAR_WIDTH = 20


def verdict(forecast: Forecast, finals: Finals) -> str:
    fastest, has_drafter = finals.fastest, finals.drafter.method is not None
    ran = f"{fastest.name}, ran {finals.gain(fastest):.2f} times as fast as plain vLLM"
    if finals.best:
        return f"The fastest finalist, {ran}."
    cause = "This target is too cheap beside its drafts, or this device has no spare compute."
    if forecast.acceptance[-1] < _POOR_ACCEPTANCE:
        tree = f"a tree of {len(forecast.acceptance) - 1}"
        gives = f"even {tree} gives about {forecast.acceptance[-1]:.2f} tokens a step"
        cause = f"These answers repeat little of their context: {gives}. Try a drafter."
        if has_drafter:
            cause = (
                f"The drafter is rarely right: {gives}. Check that it was trained for this target "
                "and for prompts like these."
            )
    elif forecast.concurrency > 1:
        cause = "It may pay at a lower concurrency."
    return f"Speculation will not pay here: the fastest finalist, {ran}. {cause}"


def show(console: Console, title: str, forecast: Forecast, finals: Finals, limit: int) -> None:
    console.print(title, style="bold")
    console.print(_estimates(forecast))
    console.print(_measurements(finals))
    console.print(verdict(forecast, finals))
    if (best := finals.best) is None:
        return
    if best.budget == limit:
        console.print("That is the widest that was tried; a higher --max-budget may do better.")
    policy = "The adaptive policy narrows it under load."
    if best.is_fixed:
        policy = "A fixed budget does not narrow, so tune again for a much higher load."
    console.print(f"{policy} Give this to `vllm serve`:\n")
    flag = f"  --speculative-config {shlex.quote(json.dumps(finals.config(best)))}"
    console.print(flag, style="bold", soft_wrap=True)


def _estimates(forecast: Forecast) -> Table:
    headers = "budget", "tokens a step", "ms a step", "tokens/s", "speed-up", ""
    table = display.table("Estimated, while decoding", *headers)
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
        )
    return table


def _measurements(finals: Finals) -> Table:
    headers = "finalist", "tokens a step", "tokens/s", "±", "speed-up"
    table = display.table("Measured, with prefill", *headers)
    for finalist, score in finals.scores.items():
        speeds = score.tokens_per_second
        table.add_row(
            finalist.name if finalist else "plain vLLM",
            f"{score.acceptance:.2f}",
            f"{score.speed:.1f}",
            f"{(max(speeds) - min(speeds)) / 2 / score.speed:.1%}" if len(speeds) > 1 else "-",
            f"{finals.gain(finalist):.2f}x",
            style="bold green" if finalist == finals.best else None,
        )
    return table


def plot(forecast: Forecast, finals: Finals, title: str, path: Path) -> None:
    figure, (left, right) = plots.new_figure(2, 5, title)
    budgets = range(1, len(forecast.acceptance))
    timed = [budget for budget in forecast.step_ms if budget]
    left.plot(budgets, forecast.acceptance[1:])
    left.set(ylabel="tokens a step")
    right.plot(budgets, [forecast.speed(budget) for budget in budgets], label="estimated")
    right.plot(timed, [forecast.speed(budget) for budget in timed], "C0o", label="step timed")
    right.axhline(forecast.speed(0), color="grey", linestyle="--", label="no draft")
    if best := finals.best:
        right.axvline(best.budget, color="C1", label=f"measured best: {best.name}")
    right.set(ylabel="tokens/s while decoding")
    right.legend(frameon=False)
    for panel in (left, right):
        panel.set_xscale("log", base=2)
        panel.set_xticks(timed, map(str, timed))
        panel.minorticks_off()
        panel.margins(y=0.1)
        panel.set(xlabel="budget", ylim=(0, None))
    plots.save(figure, path)
