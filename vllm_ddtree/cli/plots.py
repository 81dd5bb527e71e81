"""The plots of `bench` and `tune`. matplotlib is optional, and loads only to draw."""

import argparse
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vllm_ddtree.cli.display import notice
from vllm_ddtree.cli.options import new_file

if TYPE_CHECKING:
    from vllm_ddtree.cli.replay import Forecast
    from vllm_ddtree.cli.results import Results

_SUFFIXES = (".png", ".svg", ".pdf")


def plot_file(text: str) -> Path:
    path = new_file(text)
    if path.suffix.lower() not in _SUFFIXES:
        raise argparse.ArgumentTypeError(f"{path} must end in one of {', '.join(_SUFFIXES)}")
    if find_spec("matplotlib") is None:
        raise argparse.ArgumentTypeError("a plot needs matplotlib: pip install 'vllm-ddtree[plot]'")
    return path


def _panels(count: int, width: float, title: str) -> tuple[Any, list[Any]]:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(max(7, width * count), 4.2), layout="constrained")
    figure.suptitle(title, fontsize="medium", parse_math=False)
    panels = list(figure.subplots(1, count, squeeze=False)[0])
    for panel in panels:
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(axis="y", alpha=0.3)
        panel.set_axisbelow(True)
    return figure, panels


def _save(figure: Any, path: Path) -> None:
    figure.savefig(path, dpi=150)
    notice(f"Wrote {path}.")


def plot_speeds(results: "Results", path: Path) -> None:
    """A panel a temperature, a group of bars a concurrency, and whiskers over the repeats."""
    loads = results.by_load()
    temperatures = sorted({temperature for temperature, _ in loads})
    concurrencies = sorted({concurrency for _, concurrency in loads})
    families = list(dict.fromkeys(row.family for rows in loads.values() for row in rows))
    width = max(5, 0.5 * len(concurrencies) * len(families))
    figure, panels = _panels(len(temperatures), width, f"{results.model}\n{results.device}")
    bar_width, legend = 0.8 / max(1, len(families)), {}
    for (temperature, concurrency), rows in loads.items():
        for row in rows:
            place, speeds = families.index(row.family), row.tokens_per_second
            panel = panels[temperatures.index(temperature)]
            legend[row.family] = bars = panel.bar(
                concurrencies.index(concurrency) - 0.4 + (place + 0.5) * bar_width,
                row.speed,
                bar_width * 0.9,
                yerr=[[row.speed - min(speeds)], [max(speeds) - row.speed]],
                color=f"C{place}",
            )
            panel.bar_label(bars, [f"{row.speed / rows[0].speed:.2f}x"], fontsize="small")
    for panel, temperature in zip(panels, temperatures, strict=True):
        panel.set_xticks(range(len(concurrencies)), map(str, concurrencies))
        panel.set(title=f"temperature {temperature:g}", xlabel="concurrency", ylabel="tokens/s")
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=4, frameon=False)
    _save(figure, path)


def plot_forecast(forecast: "Forecast", title: str, path: Path) -> None:
    figure, (left, right) = _panels(2, 5, title)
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
    _save(figure, path)
