"""Imported once by the process that test engines are forked from. Nothing here starts a thread."""

import gc

# ruff: noqa: F401
# isort: off
from vllm.platforms import current_platform

import vllm.entrypoints.llm

if current_platform.device_type == "cpu":
    current_platform.register_triton_kernel_overrides()
    import vllm_ddtree.spec_decode.host_worker
    import vllm_ddtree.spec_decode.proposer
    import vllm_ddtree.spec_decode.scheduler
    import vllm_ddtree.host.mla
    import vllm_ddtree.host.moe
    import vllm_ddtree.model_executor.kimi_k26
    import vllm.model_executor.models.qwen3_dflash
    import vllm.model_executor.models.transformers
    import vllm.v1.engine.core

import vllm.compilation.backends
import vllm.entrypoints.common.cli_args

# vLLM collects garbage several times as it starts, which would walk and copy all of these modules.
gc.freeze()
