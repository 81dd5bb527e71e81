"""What trees cannot do exactly: refused at start-up, or degraded with one notice."""

from typing import TYPE_CHECKING, Any

import torch
from vllm.logger import init_logger

from vllm_ddtree import tree
from vllm_ddtree.config import TreeOptions
from vllm_ddtree.ops.backend import Backend, choose_by_build
from vllm_ddtree.spec_decode.startup import recurrent

if TYPE_CHECKING:
    from vllm.config import SpeculativeConfig, VllmConfig

logger = init_logger(f"vllm.{__name__}")

KV_CACHE_DTYPES = ("auto", "float16", "bfloat16", "fp8", "fp8_e4m3", "fp8_e5m2")
# These store a block only after the step that fills it has been compacted.
_KV_CONNECTORS = ("OffloadingConnector",)
# Without its fused decoder, this is the state of any hybrid.
_KIMI_STATE = "vllm.models.kimi_k3.nvidia.model_state.KimiK3ModelState"
_CHAIN_FROM_CONTEXT = 7  # its length, for a target that has no drafter and cannot verify a tree
# These say how a chain is drawn or judged. The target's own picks judge a tree.
_CHAIN_OPTIONS = {
    "enable_adaptive_verification": False,
    "use_local_argmax_reduction": False,
    "rejection_sample_method": "standard",
    "draft_sample_method": "greedy",
}


class Refusal(ValueError):
    cause: str  # without the fix


def refuse(setting: str, reason: str, fix: str = "turn it off") -> Refusal:
    stock = 'a stock method, such as "dflash"'
    refusal = Refusal(f"ddtree cannot run with {setting}: {reason}; {fix} or use {stock}")
    refusal.cause = f"{setting}: {reason}"
    return refusal


def step_backend(options: TreeOptions, device: torch.device) -> Backend:
    """Of the tree ops and of compaction. Attention's is chosen for each shape of layer."""
    return choose_by_build(options.kernels, device, (*tree.LIBRARIES, "compaction")).backend


def check_drafting(spec: "SpeculativeConfig") -> None:
    """Drop the speculative options that a tree has no use for, and refuse those it would break."""
    if spec.prefill_context_kv_only:
        raise refuse("prefill_context_kv_only=True", "nothing would be drafted", "remove it")
    if spec.rejection_sample_method == "synthetic":
        raise refuse(
            "rejection_sample_method='synthetic'", "it accepts tokens at random", "remove it"
        )
    for name, default in _CHAIN_OPTIONS.items():
        if (value := getattr(spec, name)) != default:
            logger.warning_once("ddtree ignores %s=%r, an option of chains.", name, value)
            setattr(spec, name, default)


def check_watermark(config: "VllmConfig") -> None:
    """Before vLLM's own check, whose advice is an option that we refuse."""
    if config.watermark_config is not None:
        raise refuse("watermark_config", "it needs a step's rows in token order")


def check_engine(config: "VllmConfig") -> None:
    """Refuse engine settings under which a tree could give a wrong token."""
    model, cache, parallel = config.model_config, config.cache_config, config.parallel_config
    if cache.cache_dtype not in KV_CACHE_DTYPES:
        raise refuse(
            f"kv_cache_dtype={cache.cache_dtype!r}",
            "tree attention does not read packed formats",
            f"pick one of {', '.join(KV_CACHE_DTYPES)}",
        )
    spread = "it spreads a tree's KV over several ranks"
    resliced = "it re-slices the rows that the tree mask describes"
    in_order = "it needs a step's rows in token order"
    for is_on, setting, reason in (
        (parallel.decode_context_parallel_size > 1, "decode_context_parallel_size > 1", spread),
        (parallel.prefill_context_parallel_size > 1, "prefill_context_parallel_size > 1", spread),
        (
            parallel.enable_batch_sharded_sampling,
            "enable_batch_sharded_sampling",
            "every rank needs every accepted path",
        ),
        (parallel.use_ubatching, "microbatching (enable_dbo, ubatch_size)", resliced),
        (config.aux_output_config.enabled, "enable_return_routed_experts", in_order),
        (model.enable_trace_replay, "enable_trace_replay", in_order),
    ):
        if is_on:
            raise refuse(setting, reason)
    if parallel.pipeline_parallel_size > 1 and not config.scheduler_config.async_scheduling:
        raise refuse(
            "async_scheduling off under pipeline parallelism",
            "the stages stall",
            "leave async scheduling on",
        )
    transfer = config.kv_transfer_config
    if transfer is not None and transfer.kv_connector is not None:
        early = "it could save a page before the accepted path is moved into it"
        if transfer.kv_connector not in _KV_CONNECTORS:
            raise refuse(f"the KV connector {transfer.kv_connector}", early)
        if parallel.pipeline_parallel_size > 1:
            raise refuse("KV offloading under pipeline parallelism", early)


def check_model_state(state: Any) -> None:
    """Refuse a model with step logic of its own, such as n-gram embeddings or a fused decoder."""
    from vllm.v1.worker.gpu.model_states.default import DefaultModelState
    from vllm.v1.worker.gpu.model_states.mamba_hybrid import MambaHybridModelState

    kind = type(state)
    is_kimi = f"{kind.__module__}.{kind.__name__}" == _KIMI_STATE
    if is_kimi and state.language_model.specialized_decode is None:
        return
    if kind not in (DefaultModelState, MambaHybridModelState):
        raise refuse(
            f"this target's {type(state).__name__}",
            "it may take a step's rows in order",
            "pick another target",
        )


def chain_reason(config: "VllmConfig") -> str | None:
    """Why this target can verify only a chain, if so."""
    model = config.speculative_config.target_model_config
    if reason := recurrent.chain_reason(config):
        return reason
    if getattr(model.hf_text_config, "attention_chunk_size", None):
        return "its chunked local attention goes by row, not by depth"
    if model.uses_alibi or "Step1ForCausalLM" in model.architectures:  # which vLLM leaves out
        return "its ALiBi bias goes by row, not by depth"
    if (model.is_mm_prefix_lm and model.use_mla) or model.rswa_window is not None:
        return "it has an attention mask of its own"
    return None


def has_records(config: "VllmConfig") -> bool:
    """Whether trees go through recurrent layers, which record each of their rows."""
    return recurrent.is_recurrent(config.model_config) and not chain_reason(config)


def ranks_draft_together(spec: "SpeculativeConfig") -> bool:
    """If one of them drafted another number of tokens, they could deadlock."""
    return spec.target_model_config.is_moe and spec.target_parallel_config.data_parallel_size > 1


def degrade(config: "VllmConfig") -> TreeOptions:
    """The options that this target and layout can honour. May lower the budget in `config`."""
    spec = config.speculative_config
    method = spec.speculator_config
    options, depth = method.options, method.depth or _CHAIN_FROM_CONTEXT
    if reason := chain_reason(config):
        budget = min(spec.num_speculative_tokens, options.max_depth or depth, depth)
        logger.warning_once(
            "ddtree drafts a chain of %d tokens for this target, not a tree: %s.", budget, reason
        )
        spec.num_speculative_tokens = budget
        chain = {"max_depth": None, "budget_policy": "fixed", "context_lookup": not method.depth}
        return options.model_copy(update=chain)
    if options.budget_policy == "adaptive":
        if ranks_draft_together(spec):
            reason = "the data-parallel ranks of a MoE must all draft in the same steps"
        elif spec.target_parallel_config.distributed_executor_backend == "external_launcher":
            reason = "each rank has a scheduler and a clock of its own"
        elif spec.uses_dynamic_speculative_decoding():
            reason = "num_speculative_tokens_per_batch_size is set"
    if reason:
        logger.warning_once("ddtree does not adapt its budget: %s.", reason)
        return options.model_copy(update={"budget_policy": "fixed"})
    return options
