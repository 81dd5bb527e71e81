"""C++ stand-ins for the Triton kernels that vLLM's model runner launches in a step.

What is not here still runs, in Triton's interpreter.
"""

import inspect
import sys
from collections import defaultdict
from collections.abc import Callable
from functools import cache, cached_property, partial
from importlib import import_module
from importlib.util import resolve_name
from operator import itemgetter
from typing import Any

from vllm.v1.sample.ops import topk_topp_sampler

from vllm_ddtree.host import sampled_drafts, sampling, selector, xpress
from vllm_ddtree.host.drafter_kernels import DRAFTER_KERNELS
from vllm_ddtree.ops import native
from vllm_ddtree.ops.backend import Backend

_RUNNER = "vllm.v1.worker.gpu"
_XPRESS = f"{_RUNNER}.spec_decode.xpress.kernels"
_STATES = (
    "block_table_ptrs block_table_stride_req state_base_addrs state_block_strides state_elem_sizes "
    "state_inner_sizes state_conv_widths state_group_indices state_dim_row_count "
    "state_dim_row_stride CONV_STATE_DIM_FIRST"
)

# The kernel from `_RUNNER`, the library and function that stand in for it, and the arguments that
# make up the function's struct. A trailing `_ptr` is left out.
KERNELS = {
    "buffer_utils._apply_write_kernel": (
        "step.apply_writes",
        "output output_stride write_indices write_starts write_contents write_cu_lens",
    ),
    "input_batch._prepare_prefill_inputs_kernel": (
        "step.prepare_prefill",
        "input_ids next_prefill_tokens next_prefill_tokens_stride num_lookahead idx_mapping "
        "query_start_loc all_token_ids all_token_ids_stride prefill_lens num_computed_tokens",
    ),
    "input_batch._prepare_pos_seq_lens_kernel": (
        "step.prepare_positions",
        "pos seq_lens idx_mapping query_start_loc num_computed_tokens max_num_reqs",
    ),
    "input_batch._combine_sampled_and_draft_tokens_kernel": (
        "step.combine_tokens",
        "input_ids idx_mapping last_sampled_tokens query_start_loc seq_lens prefill_len "
        "draft_tokens draft_tokens_stride cu_num_logits logits_indices NUM_NEW_SAMPLED_TOKENS",
    ),
    "input_batch._get_num_sampled_and_rejected_kernel": (
        "step.count_rejected",
        "num_sampled num_rejected seq_lens cu_num_logits idx_mapping prefill_len",
    ),
    "input_batch._post_update_kernel": (
        "step.post_update",
        "idx_mapping num_computed_tokens last_sampled_tokens output_bin_counts "
        "output_bin_counts_stride sampled_tokens sampled_tokens_stride num_sampled num_rejected "
        "query_start_loc all_token_ids all_token_ids_stride total_len draft_tokens "
        "draft_tokens_out num_draft_tokens",
    ),
    "input_batch._post_update_num_computed_tokens_kernel": (
        "step.advance",
        "idx_mapping num_computed_tokens query_start_loc",
    ),
    "input_batch._expand_idx_mapping_kernel": (
        "step.expand_mapping",
        "idx_mapping expanded_idx_mapping expanded_local_pos cu_num_logits",
    ),
    "block_table._gather_block_tables_kernel": (
        "step.gather_block_tables",
        "batch_idx_to_req_idx src_block_table_ptrs dst_block_table_ptrs block_table_strides "
        "num_blocks num_blocks_stride num_reqs num_computed_tokens sliding_window_reach "
        "block_sizes MASK_SLIDING_WINDOW",
    ),
    "block_table._compute_slot_mappings_kernel": (
        "step.compute_slots",
        "max_num_tokens idx_mapping query_start_loc pos block_table_ptrs block_table_strides "
        "block_sizes slot_mapping_enabled slot_mappings slot_mappings_stride PAD_ID",
    ),
    "..utils._zero_kv_blocks_kernel": (
        "step.zero_blocks",
        "seg_addrs seg_block_strides seg_page_sizes block_ids",
    ),
    "mm.rope._prepare_rope_positions_kernel": (
        "step.prepare_rope_positions",
        "positions positions_stride prefill_positions prefill_positions_stride0 "
        "prefill_positions_stride1 prefill_delta idx_mapping query_start_loc prefill_lens "
        "input_positions NUM_DIMS",
    ),
    "model_states.mamba_hybrid._scatter_num_accepted_kernel": (
        "states.count_accepted",
        "idx_mapping num_sampled num_accepted",
    ),
    "..mamba_utils.preprocess_mamba_align_fused_kernel": (
        "states.plan_moves",
        "idx_mapping state_idx num_computed_tokens query_start_loc num_accepted_tokens src_col "
        "src_off num_reqs MAMBA_BLOCK_SIZE",
    ),
    "..mamba_utils.precopy_mamba_align_fused_kernel": (
        "states.move_states",
        f"idx_mapping mamba_state_idx src_col token_bias {_STATES}",
    ),
    "..mamba_utils.postprocess_mamba_fused_kernel": (
        "states.keep_boundaries",
        "idx_mapping mamba_state_idx num_computed_tokens num_accepted_tokens "
        f"num_accepted_tokens_out block_size {_STATES}",
    ),
    "spec_decode.rejection_sampler._gather_draft_sampled_kernel": (
        "drafting.gather_drafts",
        "draft_sampled pos input_ids positions logits_indices expanded_idx_mapping "
        "expanded_local_pos prefill_len num_logits",
    ),
    "spec_decode.rejection_sampler._flatten_sampled_kernel": (
        "drafting.flatten_sampled",
        "flat_sampled sampled sampled_stride num_sampled cu_num_logits",
    ),
    "spec_decode.dflash.speculator._prepare_dflash_inputs_kernel": (
        "drafting.prepare_dflash",
        "out_input_ids out_query_positions out_is_padding out_query_start_loc out_seq_lens "
        "out_query_slot_mapping out_context_positions out_context_slot_mapping out_sample_indices "
        "out_sample_pos out_sample_idx_mapping out_temperature out_seeds target_positions "
        "target_query_start_loc idx_mapping last_sampled next_prefill_tokens num_sampled "
        "num_rejected temperature seeds block_table block_table_stride parallel_drafting_token_id "
        "block_size block_stride num_query_per_req num_speculative_steps max_num_reqs "
        "max_num_tokens max_model_len num_reqs SAMPLE_FROM_ANCHOR PAD_SLOT_ID",
    ),
    "spec_decode.ngram.speculator._ngram_scan_kernel": (
        "drafting.ngram_scan",
        "token_ids token_ids_stride idx_mapping total_len num_sampled scratch scratch_stride "
        "L MIN_N MAX_N",
    ),
    "spec_decode.ngram.speculator._ngram_finalize_kernel": (
        "drafting.ngram_finish",
        "token_ids token_ids_stride idx_mapping total_len last_sampled scratch scratch_stride "
        "drafts L K",
    ),
    "sample.gumbel._temperature_kernel": (
        "processors.temperature",
        "logits logits_stride expanded_idx_mapping temperature vocab_size",
    ),
    "sample.min_p._min_p_kernel": (
        "processors.min_p",
        "logits logits_stride expanded_idx_mapping min_p vocab_size",
    ),
    "sample.penalties._penalties_kernel": (
        "processors.penalties",
        "logits logits_stride expanded_idx_mapping token_ids expanded_local_pos "
        "repetition_penalty frequency_penalty presence_penalty prompt_bin_mask "
        "prompt_bin_mask_stride output_bin_counts output_bin_counts_stride vocab_size",
    ),
    "sample.penalties._bincount_kernel": (
        "processors.count_tokens",
        "expanded_idx_mapping all_token_ids all_token_ids_stride prompt_len prefill_len "
        "prompt_bin_mask prompt_bin_mask_stride output_bin_counts output_bin_counts_stride",
    ),
    "sample.logit_bias._bias_kernel": (
        "processors.bias",
        "logits logits_stride vocab_size expanded_idx_mapping num_allowed_token_ids "
        "allowed_token_ids allowed_token_ids_stride num_logit_bias bias_token_ids "
        "bias_token_ids_stride bias bias_stride pos min_lens num_stop_token_ids "
        "restore_when_all_masked stop_token_ids stop_token_ids_stride CHECK_ALL_MASKED_ROWS",
    ),
    "sample.bad_words._bad_words_kernel": (
        "processors.bad_words",
        "logits logits_stride expanded_idx_mapping bad_word_token_ids bad_word_token_ids_stride "
        "bad_word_offsets bad_word_offsets_stride num_bad_words all_token_ids "
        "all_token_ids_stride prompt_len total_len input_ids expanded_local_pos",
    ),
    "structured_outputs._apply_grammar_bitmask_kernel": (
        "processors.grammar",
        "logits logits_stride logits_indices cu_num_logits bitmask bitmask_stride vocab_size "
        "MASK_STRIDE",
    ),
    "sample.logprob._topk_log_softmax_kernel": (
        "sampling.logprobs",
        "output logits logits_stride topk_ids topk_ids_stride topk vocab_size",
    ),
    "sample.logprob._ranks_kernel": (
        "sampling.ranks",
        "output logits logits_stride token_ids vocab_size",
    ),
}
# `_apply_write_kernel` with MULTI_GROUP, where the output and its stride are tables.
_GROUP_WRITES = (
    "step.apply_group_writes",
    KERNELS["buffer_utils._apply_write_kernel"][1] + " write_group_ids",
)

# Launchers that are replaced whole. Each stand-in takes the original first.
LAUNCHERS: dict[str, Callable[..., Any]] = {
    f"{_RUNNER}.sample.gumbel.gumbel_sample": sampled_drafts.gumbel_sample,
    f"{_RUNNER}.sample.greedy_argmax.greedy_argmax": sampling.greedy_argmax,
    f"{_RUNNER}.spec_decode.rejection_sampler_utils.rejection_sample": (
        sampled_drafts.rejection_sample
    ),
    "vllm.v1.sample.ops.topk_topp_triton.apply_top_k_top_p_triton": sampling.apply_top_k_top_p,
    "vllm.model_executor.layers.logits_processor._topk": selector.top_k,
    f"{_XPRESS}.xpress_latent_pass": xpress.mix_latents,
    f"{_XPRESS}.fused_add_argmax_to_blk": xpress.pick_from_vocabulary,
    f"{_XPRESS}.fused_topc_argmax_to_blk": xpress.pick_from_candidates,
}


class NativeKernel:
    """Takes a Triton kernel's `kernel[grid](...)` calls."""

    def __init__(self, original: Any, function: str, fields: str) -> None:
        self.__wrapped__ = definition = original
        while hasattr(definition, "fn"):
            definition = definition.fn
        self._keywords = list(inspect.signature(definition).parameters)
        names = [name.removesuffix("_ptr") for name in self._keywords]
        self._pick = itemgetter(*map(names.index, fields.split()))
        self._name = function

    @cached_property
    def _function(self) -> Callable[[bytes], int]:
        """A family's library is built only by an engine that drafts with it, in its trial step."""
        return native.kernel(*self._name.split("."))

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        return partial(self._launch, grid)

    def _launch(self, grid: Any, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("CP_SIZE", 1) != 1:
            self.__wrapped__[grid](*args, **kwargs)
            return
        if callable(grid):
            grid = grid(defaultdict(lambda: 1))  # stand-ins take whole rows, whatever the block
        values = (*args, *map(kwargs.get, self._keywords[len(args) :]))
        self._function(native.pack(*(*grid, 1)[:2], *self._pick(values)))


class _WriteKernel(NativeKernel):
    def __init__(self, original: Any, function: str, fields: str) -> None:
        super().__init__(original, function, fields)
        self._grouped = NativeKernel(original, *_GROUP_WRITES)

    def _launch(self, grid: Any, *args: Any, **kwargs: Any) -> None:
        kernel = self._grouped if kwargs["MULTI_GROUP"] else self
        NativeKernel._launch(kernel, grid, *args, **kwargs)


@cache
def stand_ins() -> dict[str, Any]:
    """Each stand-in by its name in the tables above. The original is its `__wrapped__`."""
    found: dict[str, Any] = {}
    for name, spec in (KERNELS | DRAFTER_KERNELS).items():
        kind = _WriteKernel if name.endswith("_apply_write_kernel") else NativeKernel
        full_name = resolve_name(name, _RUNNER) if name[0] == "." else f"{_RUNNER}.{name}"
        found[name] = kind(_resolve(full_name), *spec)
    for name, launcher in LAUNCHERS.items():
        found[name] = partial(launcher, _resolve(name))
        found[name].__wrapped__ = _resolve(name)
    return found


def install(backend: Backend) -> None:
    """Rebind each original wherever it was imported.

    vLLM's `register_kernels` would inspect every attribute of every module, which takes seconds.
    """
    if backend != "cpp":
        # The interpreter cannot run the top-k kernel; this selects vLLM's torch form.
        topk_topp_sampler.HAS_TRITON = False
        return
    # Not a dict: kernels of different modules share names.
    named = [(name.rpartition(".")[2], stand_in) for name, stand_in in stand_ins().items()]
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith(("vllm.", "vllm_ddtree.")):
            namespace = getattr(module, "__dict__", {})
            for name, stand_in in named:
                if namespace.get(name) is stand_in.__wrapped__:
                    namespace[name] = stand_in


def _resolve(name: str) -> Any:
    module, _, attribute = name.rpartition(".")
    return getattr(import_module(module), attribute)
