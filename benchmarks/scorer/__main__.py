"""Fit the edge scorer's weights, on a CPU.

    python -m benchmarks.scorer record PROMPT_DIR FILE [--target T] [--drafter D]
    python -m benchmarks.scorer fit FILE...

`record` answers PROMPT_DIR/train-*.jsonl with an engine. `fit` writes the weights into the package,
and reports on a quarter of the requests, which it leaves out. Record several targets and drafters.
"""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from benchmarks.scorer import examples
from benchmarks.scorer.examples import Examples, examples_of
from benchmarks.scorer.fitting import fit, judge
from benchmarks.scorer.recording import record
from vllm_ddtree._harness.settings import set_environment
from vllm_ddtree.cli.engines.local import Engine
from vllm_ddtree.cli.engines.workload import Workload, evenly_spaced
from vllm_ddtree.cli.errors import CommandError
from vllm_ddtree.cli.prompts import read_prompts
from vllm_ddtree.tree.scorer import layout

_RECORDING_VERSION = 1
_CONCURRENCY = 8
_LONGEST_PROMPT = 1500  # characters


def write_recording(args: argparse.Namespace) -> None:
    sets = [read_prompts(path) for path in sorted(args.prompts.glob("train-*.jsonl"))]
    sets = [[prompt for prompt in one if len(str(prompt)) < _LONGEST_PROMPT] for one in sets]
    if not any(sets):
        raise CommandError(f"{args.prompts} has no train-*.jsonl with short prompts")
    spec = {"method": "ddtree", "model": args.drafter, "num_speculative_tokens": args.budget}
    arguments = {
        "model": args.target,
        "speculative_config": spec | {"speculator_options": {"budget_policy": "fixed"}},
        "max_model_len": 2048,
        "max_num_seqs": _CONCURRENCY,
        "kv_cache_memory_bytes": 2**29,
    }
    set_environment()
    requests = []
    with Engine("recording", arguments) as engine:
        for skip, temperature in enumerate(args.temperatures, args.skip):
            count = args.count if temperature == 0 else -(-args.count // 2)
            prompts = [prompt for one in sets for prompt in evenly_spaced(one[skip:], count)]
            workload = Workload(prompts, _CONCURRENCY, temperature, args.max_tokens)
            requests += engine.call(record, workload)
    torch.save({"format_version": _RECORDING_VERSION, "requests": requests}, args.file)


def read_recording(path: Path) -> list[dict[str, Any]]:
    stored = torch.load(path)
    if stored.get("format_version") != _RECORDING_VERSION:
        raise CommandError(f"{path} is not a recording of version {_RECORDING_VERSION}")
    return stored["requests"]


def write_weights(args: argparse.Namespace) -> None:
    """Some requests are also seen without their drafter, and a few with a wrong one."""
    recordings, parts = {path: read_recording(path) for path in args.files}, []
    for requests in recordings.values():
        for number, request in enumerate(requests):
            others = {1: [examples.absent], 3: [examples.wrong], 6: [examples.absent]}
            has_drafter = any(event.get("edges") for event in request["events"])
            drafters = [examples.as_recorded, *others.get(number % 8, []) * has_drafter]
            for drafter in drafters if number % 4 else ():
                parts += examples_of(request, drafter)
    weights = fit(Examples.join(parts), args.epochs)
    rows = ",\n".join(json.dumps([round(value, 4) for value in row]) for row in weights.tolist())
    head = f'"format_version": {layout.WEIGHTS_VERSION}'
    args.output.write_text(f'{{{head}, "weights": [\n{rows}\n]}}\n')

    print("| Recording | Sampled | Nodes | Cross-entropy | Best edge is right | It says |")
    print("| --- " * 6 + "|")
    for path, requests in recordings.items():
        for is_sampled in (False, True):
            held = [one for one in requests[::4] if bool(one["temperature"]) == is_sampled]
            if parts := [part for one in held for part in examples_of(one, examples.as_recorded)]:
                found = Examples.join(parts)
                figures = " | ".join(f"{figure:.3f}" for figure in judge(weights, found))
                print(f"| {path.stem} | {is_sampled} | {len(found.sizes)} | {figures} |")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(required=True)
    recording, fitting = commands.add_parser("record"), commands.add_parser("fit")
    recording.set_defaults(run=write_recording)
    add = recording.add_argument
    add("prompts", type=Path)
    add("file", type=Path)
    add("--target", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--drafter", help="by default none")
    add("--budget", type=int, default=15)
    add("--count", type=int, default=8, help="prompts a set when greedy; half as many sampled")
    add("--skip", type=int, default=0, help="another number gives other prompts")
    add("--temperatures", type=float, nargs="+", default=[0.0, 1.0])
    add("--max-tokens", type=int, default=128)
    fitting.set_defaults(run=write_weights)
    fitting.add_argument("files", type=Path, nargs="+")
    fitting.add_argument("--epochs", type=int, default=40)
    fitting.add_argument("--output", type=Path, default=layout.WEIGHTS_FILE)
    args = parser.parse_args(argv)
    try:
        args.run(args)
    except (OSError, CommandError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
