import time
from operator import methodcaller

import psutil
import pytest

from vllm_ddtree.cli.engines import driver
from vllm_ddtree.cli.engines.local import Engine
from vllm_ddtree.cli.engines.workload import Workload
from vllm_ddtree.cli.errors import CommandError

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def engine(engine_arguments):
    with Engine("plain", engine_arguments | {"disable_log_stats": False}) as engine:
        yield engine


def test_only_distinct_prompts_of_one_run_share_a_prefix(engine):
    def hits():
        metrics = engine.call(methodcaller("get_metrics"))
        return next(m.value for m in metrics if m.name == "vllm:prefix_cache_hits")

    before, repeated = hits(), Workload(["x" * 100], max_tokens=2, waves=3)
    for _ in range(2):
        engine.call(driver.run, repeated)
    assert hits() == before
    engine.call(driver.run, Workload(["x" * 100 + "a", "x" * 100 + "b"], max_tokens=2))
    assert hits() >= before + 64


def test_a_long_prompt_is_named(engine):
    with pytest.raises(CommandError, match=r"^prompt 2 \('x{40}\.\.\.'\) "):
        engine.call(driver.run, Workload(["short", "x" * 600]))


def test_an_engine_is_idle_between_calls(engine):
    engine.call(driver.run, Workload(["x"], max_tokens=2))
    process = psutil.Process(engine.pid)
    time.sleep(0.3)
    before = sum(process.cpu_times()[:2])
    time.sleep(0.5)
    assert sum(process.cpu_times()[:2]) - before < 0.05
