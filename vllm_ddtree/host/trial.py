"""Finds at start-up what the host platform cannot run, and says so.

vLLM's models call CUDA ops from many places, so no list of ours could be complete. Running the
model finds them all.
"""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from vllm.config import ModelConfig
from vllm.v1.worker.gpu.warmup import run_mixed_prefill_decode_warmup
from vllm.v1.worker.gpu_worker import Worker

_PROMPT_TOKENS = 3
_UNQUANTIZED = "pick an unquantized checkpoint"
# vLLM's modules that look for a GPU's kernels while a model is built: for what, and what to do.
_KERNEL_PICKERS = {
    "vllm.model_executor.kernels.": ("its quantized layers", _UNQUANTIZED),
    "vllm.model_executor.layers.fused_moe.oracle.": ("its quantized experts", _UNQUANTIZED),
    "vllm.lora.layers.fused_moe": ("LoRA on its experts", "turn LoRA off"),
}


@contextmanager
def explain_missing_kernels(model: ModelConfig) -> Iterator[None]:
    """For loading, where any other error is the checkpoint's or the settings'."""
    try:
        yield
    except Exception as error:
        if op := _missing_op(error):
            raise _refuse(model, op) from error
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        for module, (part, fix) in _KERNEL_PICKERS.items():
            if frame.f_globals.get("__name__", "").startswith(module):
                raise _refuse(model, f"it has no kernel for {part}", f"{fix}, or ") from error
        raise


@torch.inference_mode()
def run_trial(worker: Worker) -> None:
    """A prefill, and then a decode with its drafts beside another prefill. Every rank calls it."""
    runner = worker.model_runner
    num_tokens = runner.decode_query_len + _PROMPT_TOKENS
    steps = worker.execute_model, worker.sample_tokens
    try:
        if not (
            _affords_steps(worker, num_tokens)
            and run_mixed_prefill_decode_warmup(
                runner, *steps, num_tokens, prefill_only_fallback=True
            )
        ):
            runner._dummy_run(1, skip_attn=True, is_profile=True, skip_eplb=True)
    except Exception as error:
        cause = _missing_op(error) or f"a trial step failed with {type(error).__name__}: {error}"
        raise _refuse(worker.model_config, cause) from error


def _affords_steps(worker: Worker, num_tokens: int) -> bool:
    config = worker.vllm_config
    if getattr(config.attention_config.backend, "name", None) == "TRITON_ATTN":
        return False  # a step in the interpreter takes many seconds
    limit = min(worker.model_runner.max_num_tokens, config.model_config.max_model_len)
    return num_tokens + 2 * config.num_lookahead_tokens <= limit


def _missing_op(error: Exception) -> str | None:
    if isinstance(error, AttributeError) and type(error.obj).__name__ == "_OpNamespace":
        return f"it needs vLLM's CUDA op {vars(error.obj)['name']}.{error.name}"
    return None


def _refuse(model: ModelConfig, cause: str, fix: str = "") -> NotImplementedError:
    kind = ", ".join(filter(None, (model.architecture, model.quantization)))
    return NotImplementedError(
        f"the host platform cannot run {model.model} ({kind}): {cause}; {fix}run it on a GPU"
    )
