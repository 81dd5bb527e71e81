"""The proposer: one pass of the DFlash drafter, grown into a best-first tree."""

from typing import Any

import torch
from torch import nn
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.spec_decode.dflash.speculator import DFlashSpeculator
from vllm.v1.worker.gpu.states import RequestState

from vllm_ddtree.model_executor.drafter import check_drafter
from vllm_ddtree.spec_decode import graphs
from vllm_ddtree.spec_decode.draft_head import DraftHead
from vllm_ddtree.spec_decode.kernels import tree_backend
from vllm_ddtree.spec_decode.packing import pack
from vllm_ddtree.tree import Candidates, DraftTree, Noise, build_tree
from vllm_ddtree.tree.calibration import noise_weights
from vllm_ddtree.tree.lookup import find_lookup
from vllm_ddtree.tree.lookup.constants import LOOKAHEAD


class TreeProposer(DFlashSpeculator):
    _speculator_name = "DDTree"

    def __init__(
        self, vllm_config: VllmConfig, device: torch.device, req_states: RequestState
    ) -> None:
        super().__init__(vllm_config, device)
        method = self.speculative_config.speculator_config
        self.req_states = req_states
        self.options = method.options
        self.budget = method.num_speculative_tokens
        self.max_depth = self.options.max_depth or self.budget
        self.backend = tree_backend(self.options.kernels, device)

        # vLLM's input preparation lays out this many draft rows a request.
        self.depth = self.num_speculative_steps = method.depth
        num_rows = self.max_num_reqs * self.depth
        self.sample_indices = torch.zeros(num_rows, dtype=torch.int64, device=device)
        self.sample_pos = torch.zeros_like(self.sample_indices)
        self.sample_idx_mapping = torch.full_like(self.sample_indices, -1)
        self.sample_depths = torch.arange(num_rows, device=device) % self.depth + 1

        self.tree = DraftTree.empty(self.max_num_reqs, self.budget, device)
        self.spine_only = torch.zeros(self.max_num_reqs, dtype=torch.bool, device=device)
        # [num_tokens], set by the runner when the step just verified held trees.
        self.source_rows: torch.Tensor | None = None
        self._skip_noise = False
        # The most nodes that will be verified of the trees being drafted.
        self._width = self.budget
        # All ones during a dummy run, whose made-up slots may be those of live requests.
        self._slot_mask = torch.zeros((), dtype=torch.int64, device=device)

    def load_model(self, target_model: nn.Module) -> None:
        check_drafter(self.speculative_config)
        super().load_model(target_model)
        self.head = DraftHead(self.model, self.vllm_config.model_config, self.backend)

    def reset_slot(self, slot: int, spine_only: bool) -> None:
        self.tree.tokens[slot].fill_(-1)
        self.spine_only[slot].fill_(spine_only)

    def prepare_propose(
        self,
        input_batch: InputBatch,
        num_sampled: torch.Tensor,
        num_rejected: torch.Tensor,
        sampler: Sampler,
    ) -> None:
        super().prepare_propose(input_batch, num_sampled, num_rejected, sampler)
        # A graph must serve any batch, so only a CPU takes this short cut.
        temperatures = sampler.sampling_states.temperature.np[input_batch.idx_mapping_np]
        self._skip_noise = self.device.type == "cpu" and not temperatures.any()

    def propose(
        self,
        input_batch: InputBatch,
        attn_metadata: dict[str, Any],
        slot_mappings: dict[str, torch.Tensor],
        last_hidden_states: torch.Tensor,
        aux_hidden_states: list[torch.Tensor] | None,
        *args: Any,
        **kwargs: Any,
    ) -> torch.Tensor:
        """Returns the packed trees, [num_reqs, budget]."""
        rows, self.source_rows = self.source_rows, None
        # The drafter reads a request's first rows as the accepted path.
        if rows is not None and aux_hidden_states:
            aux_hidden_states = _paths_first(aux_hidden_states, rows, input_batch)
        elif rows is not None:
            (last_hidden_states,) = _paths_first([last_hidden_states], rows, input_batch)
        if is_dummy := kwargs.get("dummy_run", False):
            self._slot_mask.fill_(-1)
        elif self.device.type == "cpu":  # a graph must serve any width
            self._width = kwargs.get("num_speculative_tokens") or self.budget
        try:
            return super().propose(
                input_batch,
                attn_metadata,
                slot_mappings,
                last_hidden_states,
                aux_hidden_states,
                *args,
                **kwargs,
            )
        finally:
            self._skip_noise, self._width = False, self.budget
            if is_dummy:
                self._slot_mask.zero_()

    def _generate_draft(
        self,
        num_reqs: int,
        num_tokens_padded: int,
        attn_metadata: dict[str, Any] | None,
        slot_mappings: dict[str, torch.Tensor] | None,
        num_tokens_across_dp: torch.Tensor | None,
        cudagraph_runtime_mode: CUDAGraphMode = CUDAGraphMode.NONE,
    ) -> None:
        """Captured whole in the drafter's CUDA graph."""
        hidden_states = self._run_model(
            num_tokens_padded,
            attn_metadata,
            slot_mappings,
            num_tokens_across_dp,
            cudagraph_runtime_mode,
        )
        rows = hidden_states.index_select(0, self._reachable(self.sample_indices, num_reqs))
        candidates = self.head(rows, self.budget, self._noise(num_reqs))
        slots = self.sample_idx_mapping[: num_reqs * self.depth : self.depth]
        idx_mapping = slots | self._slot_mask
        self._build(candidates, idx_mapping)
        pack(self.tree, idx_mapping, out=self.draft_tokens[:num_reqs])

    def _reachable(self, by_draft_row: torch.Tensor, num_reqs: int) -> torch.Tensor:
        """Leave out the depths that cannot change a tree's first nodes: the head is dear."""
        values = by_draft_row[: num_reqs * self.depth]
        depth = min(self._width, self.max_depth)
        if self.options.context_lookup:
            depth = max(depth, LOOKAHEAD)
        return values if depth >= self.depth else values.view(num_reqs, -1)[:, :depth].flatten()

    def _noise(self, num_reqs: int) -> Noise | None:
        """The noise with which the target will sample each drafted position."""
        if self._skip_noise:
            return None
        slots = self._reachable(self.sample_idx_mapping, num_reqs)
        depths = self._reachable(self.sample_depths, num_reqs)
        weights = noise_weights(self.temperature[slots], depths)
        # A draw is keyed on the position before the token drawn.
        positions = self._reachable(self.sample_pos, num_reqs) - 1
        return Noise(self.seeds[slots], positions, *weights, use_fp64=self.use_fp64_gumbel)

    def _build(self, candidates: Candidates, idx_mapping: torch.Tensor) -> None:
        lookup = None
        if self.options.context_lookup:
            lookup = find_lookup(
                self.req_states.all_token_ids.gpu,
                self.req_states.total_len.gpu,
                idx_mapping,
                self.temperature,
                candidates,
                max_len=self.max_depth,
                backend=self.backend,
            )
            target = self.vllm_config.model_config
            if target.is_multimodal_model:
                # A prompt may mark its media with ids that the embedding lacks.
                lookup.tokens.clamp_(-1, target.get_vocab_size() - 1)
        build_tree(
            self.tree,
            candidates,
            idx_mapping,
            self.spine_only,
            lookup,
            max_depth=self.max_depth,
            backend=self.backend,
        )

    def _num_graph_context_tokens(self, num_reqs: int) -> int:
        width = self.speculative_config.num_speculative_tokens + 1
        return min(num_reqs * width, graphs.max_step_tokens(self.vllm_config))


def _paths_first(
    states: list[torch.Tensor], source_rows: torch.Tensor, batch: InputBatch
) -> list[torch.Tensor]:
    if not batch.has_prefill:
        return [layer.index_select(0, source_rows) for layer in states]
    # Trees lead the batch. A copy of a long prefill's rows too would raise the memory peak.
    end = int(batch.query_start_loc_np[(batch.num_draft_tokens_per_req > 0).sum()])
    paths = [layer.index_select(0, source_rows[:end]) for layer in states]
    for layer, path in zip(states, paths, strict=True):
        layer[:end] = path
    return states
