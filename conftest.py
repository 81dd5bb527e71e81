"""For the tests of the package and those of the benchmarks."""

import json
import os

import pytest

from vllm_ddtree._harness import child, settings

if "PYTEST_XDIST_WORKER" in os.environ:  # spinning threads would take the other workers' cores
    os.environ.setdefault("OMP_NUM_THREADS", "1")
settings.set_environment()
child.PRELOAD.append("tests.warm_imports")


def pytest_runtest_setup(item):
    if any(map(item.get_closest_marker, ("slow", "distributed", "extended", "install"))):
        child.warm_up()  # before a fixture can change the folder or the environment


@pytest.fixture(scope="session")
def engine_flags():
    """For a command or a benchmark, over the miniature Qwen3."""
    from vllm_ddtree._harness.miniatures import qwen

    pair = qwen.miniature()
    return [
        *("--model", pair.target, "--drafter", pair.drafter, "--dtype", "float32"),
        *("--max-model-len", 512, "--engine-args", json.dumps({"kv_cache_memory_bytes": 2**25})),
    ]
