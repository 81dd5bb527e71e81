"""A vLLM engine in a child process."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from vllm_ddtree._harness.child import Child


class ChildEngine(Child):
    """Holds `LLM(**arguments)`, which each call gets first. `before` runs there ahead of it."""

    def __init__(
        self,
        arguments: Mapping[str, Any],
        *,
        before: Callable[[], object] | None = None,
        env: Mapping[str, str] | None = None,
        log: str | None = None,
    ) -> None:
        # Calls reach the scheduler and the workers directly, so the engine's core stays there.
        env = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", **(env or {})}
        super().__init__(partial(_running, dict(arguments), before), env=env, log=log)


@contextmanager
def _running(arguments: dict[str, Any], before: Callable[[], object] | None) -> Iterator[Any]:
    from vllm import LLM

    if before is not None:
        before()
    llm = LLM(**arguments)
    try:
        yield llm
    finally:
        # An orderly shutdown takes seconds, and only what outlives this process needs it.
        config = llm.llm_engine.vllm_config
        if config.parallel_config.distributed_executor_backend != "uni" or (
            config.kv_transfer_config is not None
        ):
            llm.llm_engine.engine_core.shutdown()


def runner_of(llm: Any) -> Any:
    """The model runner of an engine with one rank."""
    return llm.llm_engine.model_executor.driver_worker.worker.model_runner
