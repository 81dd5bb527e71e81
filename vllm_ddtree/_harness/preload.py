"""Imported once by the process that host engines are forked from. Nothing here starts a thread."""

import gc
import os
import sys
from contextlib import suppress
from importlib import import_module

_MODULES = (
    "vllm.entrypoints.llm",
    "vllm_ddtree.spec_decode.worker",
    "vllm_ddtree.spec_decode.propose.dflash",
    "vllm_ddtree.spec_decode.scheduler",
    "vllm.model_executor.models.qwen3_dflash",
    "vllm.v1.engine.core",
    "vllm.compilation.backends",
    "vllm.entrypoints.common.cli_args",
)


def _preload() -> None:
    # What the imports print belongs in no terminal. Loggers keep Python's streams, so those stay.
    streams = {number: os.dup(number) for number in (1, 2)}
    with open(os.devnull, "w") as null:
        for number in streams:
            os.dup2(null.fileno(), number)
    # An engine meets the same error again, where it can be reported.
    with suppress(Exception):
        from vllm.platforms import current_platform

        current_platform.register_triton_kernel_overrides()
        for name in _MODULES:
            import_module(name)
    sys.stdout.flush()
    for number, stream in streams.items():
        os.dup2(stream, number)
        os.close(stream)
    # vLLM collects garbage several times as it starts, which would walk and copy all of these.
    gc.freeze()


_preload()
