"""The stand-ins that only one family of drafters needs, in the form of `kernels.KERNELS`."""

_TARGET_DEPENDENT = "spec_decode.target_dependent_ar.speculator"
_MULTI_MODULE = "spec_decode.multi_module_mtp.speculator"
_SELECTOR = "spec_decode.dflash2.speculator"

_DECODE_INPUTS = "input_ids positions sample_src_positions seq_lens ADVANCE_DRAFT_POSITIONS"
_REPLAY = "idx_mapping query_start_loc num_rejected num_cached_tokens num_speculative_steps"
_SPANS = "idx_mapping query_start_loc last_token_indices"
_HIDDEN = "draft_input_hidden_states draft_input_hidden_states_stride0"
_SAVED = (
    "cached_target_hidden_states cached_target_hidden_states_stride0 "
    "cached_target_hidden_states_stride1 cached_draft_input_embeds "
    "cached_draft_input_embeds_stride0 cached_draft_input_embeds_stride1 hidden_size "
    "USE_INPUT_EMBEDS"
)

DRAFTER_KERNELS = {
    f"{_TARGET_DEPENDENT}._prepare_prefill_inputs_kernel": (
        "autoregressive.shift_tokens",
        "last_token_indices draft_current_step draft_input_ids draft_positions "
        "draft_query_start_loc draft_seq_lens target_input_ids target_positions query_start_loc "
        "seq_lens idx_mapping last_sampled next_prefill_tokens num_sampled num_rejected "
        "max_num_reqs",
    ),
    f"{_TARGET_DEPENDENT}._prepare_decode_inputs_kernel": (
        "autoregressive.begin_decode",
        f"{_DECODE_INPUTS} query_start_loc draft_tokens draft_tokens_stride target_seq_lens "
        "num_rejected max_num_reqs max_model_len",
    ),
    f"{_TARGET_DEPENDENT}._update_draft_inputs_kernel": (
        "autoregressive.feed_back",
        f"{_DECODE_INPUTS} next_input_hidden_states next_input_hidden_states_stride "
        "output_draft_tokens output_draft_tokens_stride hidden_states hidden_states_stride "
        "draft_tokens current_draft_step max_model_len hidden_size num_speculative_steps",
    ),
    "spec_decode.standalone_ar.speculator._prepare_prefill_inputs_kernel": (
        "autoregressive.append_token",
        "last_token_indices out_input_ids out_positions out_query_start_loc out_seq_lens "
        "target_input_ids target_positions query_start_loc seq_lens idx_mapping last_sampled "
        "num_rejected max_num_reqs max_model_len",
    ),
    f"{_MULTI_MODULE}._prepare_input_buffers_kernel": (
        "mtp.prepare_tokens",
        f"{_REPLAY} last_token_indices draft_input_ids draft_positions draft_seq_lens "
        "draft_input_id_overrides draft_input_id_overrides_stride0 target_input_ids "
        "target_positions target_seq_lens cached_draft_input_ids cached_draft_input_ids_stride0 "
        "next_prefill_tokens next_prefill_tokens_stride0 last_sampled num_sampled max_num_reqs",
    ),
    f"{_MULTI_MODULE}._prepare_input_hidden_states_and_embeddings_kernel": (
        "mtp.prepare_states",
        f"{_REPLAY} {_HIDDEN} input_embeds input_embeds_stride0 {_SAVED} target_hidden_states "
        "target_hidden_states_stride0",
    ),
    f"{_MULTI_MODULE}._pad_trailing_draft_slots_kernel": (
        "mtp.pad_slots",
        "slot_mappings slot_mappings_stride0 query_start_loc last_token_indices PAD_ID",
    ),
    f"{_MULTI_MODULE}._cache_inputs_kernel": (
        "mtp.save_rows",
        f"{_SPANS} {_HIDDEN} draft_input_embeds draft_input_embeds_stride0 {_SAVED} "
        "draft_input_ids cached_draft_input_ids cached_draft_input_ids_stride0 num_cached_tokens "
        "num_speculative_steps",
    ),
    f"{_MULTI_MODULE}._shift_input_ids_kernel": (
        "mtp.shift_ids",
        f"{_SPANS} input_ids draft_tokens",
    ),
    f"{_MULTI_MODULE}._shift_input_embeds_kernel": (
        "mtp.shift_embeds",
        f"{_SPANS} input_embeds input_embeds_stride0 draft_embeds draft_embeds_stride0 hidden_size",
    ),
    f"{_SELECTOR}._selector_walk_kernel": (
        "selector.walk",
        "scores candidate sample_pos req_state temperature seeds tokens realized_scores num_steps "
        "top_k SAMPLE_PROBABILISTIC USE_FP64",
    ),
    f"{_SELECTOR}._cache_draft_logits_kernel": (
        "selector.publish",
        "draft_logits draft_logits_stride_0 draft_logits_stride_1 draft_logits_row_mapping "
        "cached_candidate candidate scores req_state num_steps top_k",
    ),
}
