"""What users' programs and files rely on. A release may add to all this, and take nothing away.

The JSON files here were written by release 0.1.0 (commit 1f3b22b), and must never be rewritten.
Only the drafter's path in tune.json was made relative.
"""

import json
import os
import pkgutil
import subprocess
import sys
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

import pytest
import torch

from vllm_ddtree._harness.child import in_child
from vllm_ddtree._harness.miniatures import qwen
from vllm_ddtree._harness.settings import SMALL_ENGINE, ddtree
from vllm_ddtree.cli import main as cli
from vllm_ddtree.config import DEFAULT_BUDGET, MAX_BUDGET, parse_options

HERE = Path(__file__).parent
# Each option's default, and then its other values.
OPTIONS = {
    "max_depth": [None, 1, 31],
    "budget_policy": ["adaptive", "fixed"],
    "context_lookup": [True, False],
    "kernels": ["auto", "cuda", "triton", "cpp", "torch"],
}
METRICS = {
    "vllm:ddtree_accepted_nodes": ("origin", "spine side lookup"),
    "vllm:ddtree_fallbacks": (
        "reason",
        "uncaptured_batch uneven_trees custom_processor chain_target",
    ),
}
STOCK_METRICS = "drafts draft_tokens verified_tokens accepted_tokens accepted_tokens_per_pos"
TRACE_KEYS = {"request_id", "tokens", "parents", "origins", "path", "emitted", "seconds"}


def stored(name):
    return json.loads((HERE / f"{name}.json").read_text())


def printed_by(*argv):
    with redirect_stdout(StringIO()) as printed:
        assert cli.main([*map(str, argv)]) == 0
    return printed.getvalue()


def keys_of(value, above=""):
    if isinstance(value, list):
        return {key for item in value for key in keys_of(item, f"{above}[]")}
    if not isinstance(value, dict) or above.endswith("speculative_config"):  # vLLM's, or the user's
        return {above}
    return {key for name, item in value.items() for key in keys_of(item, f"{above}.{name}")}


@pytest.mark.parametrize("name", OPTIONS)
def test_each_option_keeps_its_default_and_its_values(name):
    assert (DEFAULT_BUDGET, MAX_BUDGET) == (31, 512)
    assert getattr(parse_options(None, 31), name) == OPTIONS[name][0]
    assert [getattr(parse_options({name: v}, 31), name) for v in OPTIONS[name]] == OPTIONS[name]


@pytest.mark.parametrize("command", stored("flags"))
def test_each_flag_keeps_its_count_of_values_and_its_default(command):
    parser = cli._parser([command])._subparsers._group_actions[0].choices[command]
    flags = {
        flag: [action.nargs, action.default]
        for action in parser._actions
        for flag in action.option_strings or [action.dest]
    }
    released = stored("flags")[command]
    assert {flag: flags.get(flag) for flag in released} == released


def test_saved_results_open_whole():
    assert json.loads(printed_by("bench", "--compare", HERE / "bench.json", "--json")) == stored(
        "bench"
    )
    tables = printed_by("bench", "--compare", HERE / "bench.json")
    assert all(row["variant"] in tables for row in stored("bench")["rows"])


@pytest.mark.slow
@pytest.mark.parametrize("command", ["bench", "tune", "check"])
def test_each_command_prints_every_released_key(command, engine_flags):
    load = ["--num-prompts", 2, "--max-tokens", 32, *engine_flags]
    arguments = {
        "bench": ["--variants", "plain", "fixed-7", "--repeats", 1, *load],
        "tune": ["--max-budget", 3, *load],
        "check": [qwen.miniature().target, qwen.miniature().drafter],
    }[command]
    run = in_child if command == "check" else lambda function, *args: function(*args)
    printed = json.loads(run(printed_by, command, *arguments, "--json"))
    assert printed["format_version"] == stored(command)["format_version"]
    assert keys_of(stored(command)) - keys_of(printed) == set()


@pytest.mark.slow
def test_the_two_classes_are_also_under_their_old_paths():
    def resolve():
        names = ":TreeWorker .worker:TreeWorker :TreeScheduler .scheduler:TreeScheduler"
        names += " .host_worker:HostTreeWorker .scheduler:AsyncTreeScheduler"
        return [pkgutil.resolve_name(f"vllm_ddtree.spec_decode{name}") for name in names.split()]

    def relate():
        worker, old_worker, scheduler, old_scheduler, on_host, overlapped = resolve()
        are_same = worker is old_worker and scheduler is old_scheduler
        return are_same, issubclass(on_host, worker), issubclass(overlapped, scheduler)

    assert in_child(relate) == (True, True, True)


def test_the_package_of_the_two_classes_loads_neither_until_asked():
    code = "import sys, vllm_ddtree.spec_decode; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.fixture(scope="module")
def seen():
    """From a new interpreter, in which those classes are the first thing imported."""
    pair, (prompt,) = qwen.miniature(), qwen.prompts([12])
    own = {"model": str(pair.target), "speculative_config": ddtree(pair.drafter)}
    given = map(json.dumps, (SMALL_ENGINE | own | {"disable_log_stats": False}, prompt))
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    env["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    argv = [sys.executable, HERE / "user_program.py", *given]
    done = subprocess.run(argv, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout.rpartition("\nSEEN ")[2].splitlines()[0]) | {"prompt": prompt}


@pytest.mark.slow
def test_a_users_own_worker_and_scheduler_serve_trees(seen):
    logits = qwen.miniature().oracle()(torch.tensor([seen["prompt"] + seen["tokens"]])).logits
    assert seen["tokens"] == logits[0, len(seen["prompt"]) - 1 : -1].argmax(1).tolist()
    assert seen["ranks"] == [0] and seen["num_scheduled"] > 1
    assert all(step.keys() >= TRACE_KEYS for step in seen["steps"])
    assert {step["origins"][node - 1] for step in seen["steps"] for node in step["path"]} == {0, 1}


@pytest.mark.slow
def test_each_metric_keeps_its_name_and_its_labels(seen):
    for name, (label, values) in METRICS.items():
        found = {labels[label] for other, labels in seen["metrics"] if other == name}
        assert found >= set(values.split())
    names = {name for name, _ in seen["metrics"]}
    assert names >= {f"vllm:spec_decode_num_{name}" for name in STOCK_METRICS.split()}
