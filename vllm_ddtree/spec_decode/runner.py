"""vLLM's model runner, with the tree's work added to each phase of a step."""

from typing import Any

import torch
from torch import nn
from vllm.config import VllmConfig, get_layers_from_vllm_config
from vllm.logger import init_logger
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.worker.gpu.cudagraph_utils import ModelCudaGraphManager
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from vllm_ddtree.spec_decode import files, graphs, warmup
from vllm_ddtree.spec_decode.attention import drop_drafter_builders, wrap_layers
from vllm_ddtree.spec_decode.attention.builder import count_tree_requests
from vllm_ddtree.spec_decode.compactor import Compactor
from vllm_ddtree.spec_decode.kernels import tree_backend
from vllm_ddtree.spec_decode.layout import TreeLayout, query_start_loc
from vllm_ddtree.spec_decode.pipeline import EarlierStage
from vllm_ddtree.spec_decode.report import PendingReport, ReportingOutput
from vllm_ddtree.spec_decode.scorer import TreeScorer
from vllm_ddtree.spec_decode.support import chain_reason, check_model_state
from vllm_ddtree.spec_decode.trace import Trace
from vllm_ddtree.tree.budget import ladder

logger = init_logger(f"vllm.{__name__}")


class TreeRunner(GPUModelRunner):
    def __init__(self, vllm_config: VllmConfig, device: torch.device) -> None:
        super().__init__(vllm_config, device)
        self.options = self.speculative_config.speculator_config.options
        self.budget = self.num_speculative_steps
        self.chain_only = chain_reason(self.model_config) is not None
        backend = tree_backend(self.options.kernels, device)
        self.layout = TreeLayout(self.max_num_tokens, self.budget, device, backend)
        self.earlier_stage = (
            None if self.is_last_pp_rank else EarlierStage(self.pp_handler, self.layout)
        )
        self.trace: Trace | None = None
        self._report: PendingReport | None = None
        self._fallbacks: list[str] = []

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        if not kwargs.get("load_dummy_weights"):
            files.check_models(self.vllm_config)
        super().load_model(*args, **kwargs)
        if not self.chain_only:
            check_model_state(self.model_state)
        wrap_layers(self._tree_layers().values(), self.layout.ancestors, self.options.kernels)
        if self.is_last_pp_rank:
            self.rejection_sampler = self.scorer = TreeScorer(
                self.sampler, self.speculative_config, self.speculator.tree, self.layout
            )

    def _tree_layers(self) -> dict[str, nn.Module]:
        """The target's layers that hold a tree's KV. A chain needs neither mask nor compaction."""
        layers = get_layers_from_vllm_config(self.vllm_config, AttentionLayerBase)
        return {
            name: layer
            for name, layer in layers.items()
            if not (self.chain_only or layer.is_draft_layer)
            and getattr(layer, "attn_type", "decoder") not in ("encoder", "encoder_only")
        }

    def initialize_kv_cache(self, *args: Any, **kwargs: Any) -> None:
        super().initialize_kv_cache(*args, **kwargs)
        drop_drafter_builders(self.attn_groups, self.compilation_config.static_forward_context)
        self.compactor = Compactor(self._tree_layers(), self.kv_cache_config, self.layout.backend)
        if self.options.budget_policy == "adaptive":
            self.cudagraph_manager: ModelCudaGraphManager = ModelCudaGraphManager(
                self.vllm_config,
                self.device,
                self.cudagraph_manager.cudagraph_mode,
                decode_query_lens={width + 1: self.max_num_reqs for width in ladder(self.budget)},
                lora_capture_cases=self.lora_capture_cases,
            )

    @torch.inference_mode()
    def _dummy_sampler_run(self, hidden_states: torch.Tensor) -> None:
        super()._dummy_sampler_run(hidden_states)
        warmup.sample_widest_trees(self, hidden_states)

    def finish_requests(self, scheduler_output: SchedulerOutput) -> None:
        if self.earlier_stage is not None:
            self.earlier_stage.compact_due(scheduler_output, self.compactor)
        super().finish_requests(scheduler_output)

    def add_requests(self, scheduler_output: SchedulerOutput) -> None:
        super().add_requests(scheduler_output)
        for request in scheduler_output.scheduled_new_reqs:
            slot = self.req_states.req_id_to_index[request.req_id]
            # The scheduler may pad a new request with drafts, of which none may be accepted.
            self.req_states.draft_tokens[slot].fill_(-1)
            if self.is_last_pp_rank:
                if is_custom := self.scorer.picker.has_custom_processor(slot):
                    logger.warning_once(
                        "ddtree drafts a chain for requests that use a custom logits processor, "
                        "which cannot see a tree. Other requests keep their trees."
                    )
                if spine_only := self.chain_only or is_custom:
                    self._fallbacks.append("custom_processor" if is_custom else "chain_target")
                self.speculator.reset_slot(slot, spine_only)

    def prepare_inputs(
        self, scheduler_output: SchedulerOutput, batch_req_state: Any, batch_desc: Any, *args: Any
    ) -> InputBatch:
        batch = super().prepare_inputs(scheduler_output, batch_req_state, batch_desc, *args)
        if self.is_last_pp_rank:
            self._fallbacks += graphs.find_fallbacks(self.cudagraph_manager, batch_desc, batch)
        return batch

    def prepare_attn(self, input_batch: InputBatch) -> tuple[Any, torch.Tensor]:
        # Slots follow from consecutive positions, so they come before the positions by depth.
        block_tables, self._slot_mappings = super().prepare_attn(input_batch)
        if count_tree_requests(input_batch.query_start_loc_np, self.budget + 1)[0]:
            if self.earlier_stage is not None:
                drafts = self.req_states.draft_tokens
                self.earlier_stage.lay_out(input_batch, drafts, self._slot_mappings)
            else:
                self.layout.write(self.speculator.tree, input_batch.idx_mapping, input_batch)
        return block_tables, self._slot_mappings

    def sample(
        self,
        hidden_states: torch.Tensor,
        input_batch: InputBatch,
        grammar_output: GrammarOutput | None,
    ) -> Any:
        result = super().sample(hidden_states, input_batch, grammar_output)
        accepted, self.scorer.accepted = self.scorer.accepted, None
        if accepted is not None:
            # Now, because the drafter overwrites the slot mappings.
            self.compactor(accepted, self._slot_mappings, query_start_loc(input_batch))
            self.speculator.source_rows = accepted.source_rows
        if self.trace is not None:
            self.trace.note_trees(input_batch, self.req_states.draft_tokens)
        fallbacks, self._fallbacks = self._fallbacks, []
        self._report = PendingReport(input_batch, accepted, self._report, fallbacks)
        return result

    def sample_tokens(self, grammar_output: GrammarOutput | None) -> Any:
        output = super().sample_tokens(grammar_output)
        if self.earlier_stage is not None:
            self.earlier_stage.await_paths()
        elif output is not None and self._report is not None:
            observe = self.trace.note_output if self.trace else None
            return ReportingOutput(output, self._report, observe)
        return output

    def shutdown(self) -> None:
        # These hold the caches and the model's layers.
        for name in ("compactor", "scorer"):
            self.__dict__.pop(name, None)
        super().shutdown()
