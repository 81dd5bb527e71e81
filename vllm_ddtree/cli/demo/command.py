"""Answer a prompt with DDTree, show where each token came from, draw one of its trees, and race
plain vLLM."""

import argparse
from contextlib import ExitStack
from dataclasses import replace
from statistics import median

from vllm_ddtree.cli import display, options
from vllm_ddtree.cli.demo import view
from vllm_ddtree.cli.demo.driver import answer, family, first_difference
from vllm_ddtree.cli.engines import configs, driver
from vllm_ddtree.cli.engines.local import Engine
from vllm_ddtree.cli.engines.machine import choose_platform
from vllm_ddtree.cli.engines.workload import Run, Workload
from vllm_ddtree.cli.errors import CommandError
from vllm_ddtree.cli.prompts.builtin import DEMO_PROMPT

_ROUNDS = 3
# Two engines share the device, so each takes little of it.
_SMALL_ENGINE = {
    "max_model_len": 2048,
    "max_num_seqs": 1,
    "kv_cache_memory_bytes": 2**27,
    "gpu_memory_utilization": 0.2,
}
_KV_BYTES_FOR_OTHER_MODELS = 2**30
# The widest gap between two logits that rounding can close: a few steps of the format near 32.
_NEAR_TIE = {"bfloat16": 0.5, "float16": 0.1, "float32": 0.001}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("prompt", nargs="*", help="what to ask (default: to write a small function)")
    add("--budget", type=options.positive, default=15, metavar="N", help="nodes (default: 15)")
    add("--max-tokens", type=options.positive, default=200, metavar="N", help="(default: 200)")
    options.add_engine_arguments(parser)


def run(args: argparse.Namespace) -> int:
    prompt = " ".join(args.prompt) if args.prompt else DEMO_PROMPT
    if not prompt.strip():
        raise CommandError("the prompt is empty; type one, or leave it out")
    model, base = options.models(args, "--budget")
    small = dict(_SMALL_ENGINE)
    if model != options.DEMO_TARGET:
        small["kv_cache_memory_bytes"] = _KV_BYTES_FOR_OTHER_MODELS
    arguments = options.engine_arguments(args, **small)
    # A fixed budget gives the same answer each time, even in 16 bits.
    config = configs.trees(base, args.budget, budget_policy="fixed")
    workload = Workload([prompt], max_tokens=args.max_tokens)
    choose_platform()
    console = display.output()

    with ExitStack() as stack:
        with display.progress(4) as stages:
            stages.begin("Importing vLLM")
            plain = stack.enter_context(Engine("plain", arguments))
            stages.begin(f"Loading {model} (a first run also downloads it and compiles kernels)")
            plain.wait()
            stages.begin("Loading it again, with trees")
            trees = Engine("ddtree", arguments | {"speculative_config": config})
            stack.enter_context(trees).wait()
            stages.begin("Warming up")
            for engine in (plain, trees):
                engine.call(driver.run, replace(workload.warm_up(), max_tokens=8))

        drafter = trees.call(family)
        steps = view.show_answer(console, prompt, drafter, trees.stream(answer, workload))
        view.show_tree(console, steps)
        plain_run, tree_run = _race([plain, trees], workload)
        setting = plain.call(driver.describe)
        view.show_race(console, plain_run, tree_run, setting, _ROUNDS)
        expected, got = plain_run.replies[0].tokens, tree_run.replies[0].tokens
        if got == expected:
            view.show_same(console, len(got))
            return 0
        flip = plain.call(first_difference, workload, expected, got)
        is_near_tie = flip.logit_gap <= _NEAR_TIE[setting["dtype"]]
        view.show_flip(console, flip, setting["dtype"], is_near_tie)
        return 0 if is_near_tie else 1


def _race(engines: list[Engine], workload: Workload) -> list[Run]:
    """Each engine's run, with the median time of rounds in which they take turns, untraced."""
    runs: list[list[Run]] = [[] for _ in engines]
    with display.progress(_ROUNDS) as stages:
        for number in range(1, _ROUNDS + 1):
            stages.begin(f"Timing both engines, round {number} of {_ROUNDS}")
            for engine, own in zip(engines, runs, strict=True):
                own.append(engine.call(driver.run, workload))
    return [replace(own[0], seconds=median(run.seconds for run in own)) for own in runs]
