"""Measure plain vLLM, the drafter's stock method at its best length, and ddtree, on your own
prompts. One engine is loaded at a time."""

import argparse
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from vllm_ddtree.cli import display, options, plots
from vllm_ddtree.cli.bench import view
from vllm_ddtree.cli.bench.results import Results, Row, combine, read_results, summarise
from vllm_ddtree.cli.engines import driver, variants
from vllm_ddtree.cli.engines.drafter import identify
from vllm_ddtree.cli.engines.local import Engine
from vllm_ddtree.cli.engines.machine import choose_platform
from vllm_ddtree.cli.engines.variants import Variant
from vllm_ddtree.cli.engines.workload import WAVES, Run, Workload, evenly_spaced
from vllm_ddtree.cli.errors import CommandError

_DEFAULT_VARIANTS = ["plain", "stock", "ddtree"]
_TIMING_REQUESTS = 2
_LOCAL_ONLY = ("variants", "drafter", "speculative_config", "engine_args", *options.AS_IN_VLLM)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--variants",
        nargs="+",
        metavar="NAME",
        help=f"what to measure, of {variants.NAMES} (default: {' '.join(_DEFAULT_VARIANTS)})",
    )
    add = options.add_prompt_arguments(parser).add_argument
    add(
        "--concurrency",
        type=options.positive,
        nargs="+",
        default=[1],
        metavar="N",
        help="requests in flight (default: 1)",
    )
    add(
        "--temperature",
        type=options.temperature,
        nargs="+",
        default=[0.0],
        metavar="T",
        help="(default: 0)",
    )
    add("--repeats", type=options.positive, default=3, metavar="N", help="runs a load (default: 3)")
    options.add_engine_arguments(parser)
    add = parser.add_argument_group("without loading a model").add_argument
    add("--url", help="measure this running server; its key, if any, goes in VLLM_API_KEY")
    add("--name", default="server", help="what to call the server; plain makes it the baseline")
    add("--compare", type=Path, nargs="+", metavar="FILE", help="show saved results side by side")
    add = parser.add_argument_group("output").add_argument
    add("--json", action="store_true", help="print JSON, not tables")
    add("--save", type=options.new_file, metavar="FILE", help="write the JSON here as it comes")
    add("--plot", type=plots.plot_file, metavar="FILE", help="draw the speeds: .png, .svg or .pdf")


def run(args: argparse.Namespace) -> int:
    _check_mode(args)
    measure = _read_saved if args.compare else _measure_server if args.url else _measure_engines
    for results in measure(args):
        if args.save:
            args.save.write_text(results.to_json())
    if args.json:
        sys.stdout.write(results.to_json())
    else:
        view.show(display.output(), results)
    if args.plot:
        view.plot(results, args.plot)
    return 0


def _check_mode(args: argparse.Namespace) -> None:
    if args.compare:
        mode, unused = "--compare shows saved results", ["url", "model", "prompts", *_LOCAL_ONLY]
    elif args.url:
        mode, unused = "--url measures the server as it is", list(_LOCAL_ONLY)
    else:
        return
    for name in unused:
        if getattr(args, name):
            raise CommandError(f"{mode}, so --{name.replace('_', '-')} has no effect; drop it")


def _workloads(args: argparse.Namespace) -> list[Workload]:
    prompts = options.prompts(args)
    return [
        Workload(prompts, concurrency, temperature, args.max_tokens, args.raw, WAVES)
        for temperature in sorted(set(args.temperature))
        for concurrency in sorted(set(args.concurrency))
    ]


def _read_saved(args: argparse.Namespace) -> Iterator[Results]:
    yield combine([(path, read_results(path)) for path in args.compare])


def _measure_server(args: argparse.Namespace) -> Iterator[Results]:
    from vllm_ddtree.cli.engines.remote import Server

    workloads = _workloads(args)
    server = Server(args.url, args.model, os.environ.get("VLLM_API_KEY"))
    results = Results(model=server.model, device=server.url.rpartition("@")[2])
    variant = Variant(args.name, None, args.name)
    with display.progress(len(workloads) * (args.repeats + 1)) as stages:
        for workload in workloads:
            results.rows.append(_measure(variant, server.run, workload, args.repeats, stages))
            yield results


def _measure_engines(args: argparse.Namespace) -> Iterator[Results]:
    model, base = options.models(args)
    workloads = _workloads(args)
    arguments = options.engine_arguments(args, max_num_seqs=max(args.concurrency))
    names = args.variants or _DEFAULT_VARIANTS
    variants.check_names(names, base)
    choose_platform()
    chosen = variants.choose(names, base, cache(partial(identify, arguments, base)))
    results = Results(model=model)
    with display.progress(len(chosen) * (1 + len(workloads) * (args.repeats + 2))) as stages:
        for variant in chosen:
            stages.begin(f"{variant.name}: loading")
            config = {"speculative_config": variant.speculative_config}
            with Engine(variant.name, arguments | config) as engine:
                results = results.model_copy(update=engine.call(driver.describe))
                run_workload = partial(engine.call, driver.run)
                rows = [_measure(variant, run_workload, w, args.repeats, stages) for w in workloads]
                # Last, because an adaptive budget would learn from these slowed steps.
                for row, workload in zip(rows, workloads, strict=True):
                    stages.begin(f"{_label(variant, workload)}: timing a step's parts")
                    count = max(_TIMING_REQUESTS, workload.concurrency)
                    few = replace(workload, prompts=evenly_spaced(workload.prompts, count), waves=1)
                    row.step_ms = engine.call(driver.time_parts, few)
            results.rows += rows
            yield results


def _measure(
    variant: Variant,
    run_workload: Callable[[Workload], Run],
    workload: Workload,
    repeats: int,
    stages: display.Stages,
) -> Row:
    label = _label(variant, workload)
    stages.begin(f"{label}: warming up")
    run_workload(workload.warm_up())
    runs = []
    for number in range(1, repeats + 1):
        stages.begin(f"{label}: run {number} of {repeats}")
        runs.append(run_workload(workload))
    return summarise(variant, workload, runs)


def _label(variant: Variant, workload: Workload) -> str:
    load = f"concurrency {workload.concurrency}, temperature {workload.temperature:g}"
    return f"{variant.name}, {load}"
