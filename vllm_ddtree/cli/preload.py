"""Imported once by the process that host engines are forked from. Nothing here starts a thread."""

import gc
import os
from contextlib import suppress
from importlib import import_module

_MODULES = (
    "vllm.entrypoints.llm",
    "vllm_ddtree.spec_decode.host_worker",
    "vllm_ddtree.spec_decode.proposer",
    "vllm_ddtree.spec_decode.scheduler",
    "vllm.model_executor.models.qwen3_dflash",
    "vllm.v1.engine.core",
    "vllm.compilation.backends",
    "vllm.entrypoints.common.cli_args",
)


def _preload() -> None:
    with open(os.devnull, "w") as null:
        os.dup2(null.fileno(), 1)
        os.dup2(null.fileno(), 2)
    # An engine meets the same error again, where it can be reported.
    with suppress(Exception):
        from vllm.platforms import current_platform

        current_platform.register_triton_kernel_overrides()
        for name in _MODULES:
            import_module(name)
    # vLLM collects garbage several times as it starts, which would walk and copy all of these.
    gc.freeze()


_preload()
