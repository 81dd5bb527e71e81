"""The pair under test. Its options are declared in the conftest above."""

import json
from dataclasses import dataclass
from pathlib import Path

import pytest

from vllm_ddtree._harness.miniatures import qwen


@dataclass(frozen=True)
class Pair:
    target: str
    drafter: str
    budget: int
    arguments: dict
    min_acceptance: float
    near_tie: float


def _read_arguments(option):
    try:
        arguments = json.loads(option.engine_args)
    except json.JSONDecodeError:
        arguments = None
    if not isinstance(arguments, dict):
        raise pytest.UsageError(
            f"--engine-args is {option.engine_args!r}; give a JSON object, such as "
            """'{"tensor_parallel_size": 2}'"""
        )
    return arguments


def pytest_collection_modifyitems(config, items):
    option = config.option
    if bool(option.target) != bool(option.drafter):
        raise pytest.UsageError("give both --target and --drafter, or neither for the miniature")
    _read_arguments(option)
    if option.target:
        ours = [item for item in items if item.path.parent == Path(__file__).parent]
        others = [item for item in ours if "pair" not in item.fixturenames]
        config.hook.pytest_deselected(items=others)
        items[:] = [item for item in items if item not in others]
        for item in ours:
            item.add_marker(pytest.mark.timeout(0))  # a large model can load for an hour


@pytest.fixture(scope="session")
def pair(pytestconfig):
    option = pytestconfig.option
    if option.target:
        target, drafter = option.target, option.drafter
        arguments = {"dtype": "auto", "kv_cache_memory_bytes": None}
    else:
        target, drafter = str(qwen.miniature().target), str(qwen.miniature().drafter)
        arguments = {"kv_cache_memory_bytes": 2**25}
    arguments |= {"max_model_len": 2048} | _read_arguments(option)
    return Pair(target, drafter, option.budget, arguments, option.min_acceptance, option.near_tie)
