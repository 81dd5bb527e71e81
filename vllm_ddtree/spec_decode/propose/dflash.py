"""The adapter for DFlash, whose one pass gives a distribution for each depth."""

from typing import Any

import torch
from torch import nn
from vllm.config import VllmConfig
from vllm.v1.worker.gpu.spec_decode.dflash.speculator import DFlashSpeculator
from vllm.v1.worker.gpu.states import RequestState

from vllm_ddtree.model_executor.drafter import check_drafter
from vllm_ddtree.spec_decode.observe import timing
from vllm_ddtree.spec_decode.propose.draft_head import DraftHead
from vllm_ddtree.spec_decode.propose.proposer import TreeProposer
from vllm_ddtree.spec_decode.startup import graphs
from vllm_ddtree.tree import marginal_edges


class DFlashProposer(TreeProposer, DFlashSpeculator):
    def __init__(
        self, vllm_config: VllmConfig, device: torch.device, req_states: RequestState
    ) -> None:
        super().__init__(vllm_config, device, req_states)
        # vLLM's input preparation lays out this many draft rows a request.
        self.num_speculative_steps = self.depth
        num_rows = self.max_num_reqs * self.depth
        self.sample_indices = torch.zeros(num_rows, dtype=torch.int64, device=device)
        self.sample_pos = torch.zeros_like(self.sample_indices)
        self.sample_idx_mapping = torch.full_like(self.sample_indices, -1)
        self.sample_depths = torch.arange(num_rows, device=device) % self.depth + 1

    def load_model(self, target_model: nn.Module) -> None:
        check_drafter(self.speculative_config)
        super().load_model(target_model)
        self.head = DraftHead(self.model, self.target_config, self.backend)

    def _generate_draft(self, num_reqs: int, *args: Any, **kwargs: Any) -> None:
        """Captured whole in the drafter's CUDA graph."""
        hidden_states = self._run_model(*args, **kwargs)
        rows, slots, positions, depths = (
            values.view(-1, self.depth)[:num_reqs, : self.useful_depth].flatten()
            for values in (
                self.sample_indices,
                self.sample_idx_mapping,
                self.sample_pos,
                self.sample_depths,
            )
        )
        noise = self.noise(slots, positions, depths)
        candidates = self.head(hidden_states.index_select(0, rows), self.budget, noise)
        with timing.part("grow"):
            edges = marginal_edges(candidates, num_reqs, backend=self.backend)
        self.write_trees(edges, candidates, slots[:: self.useful_depth])

    def _num_graph_context_tokens(self, num_reqs: int) -> int:
        rows_each = self.speculative_config.num_speculative_tokens + 1
        return min(num_reqs * rows_each, graphs.max_step_tokens(self.vllm_config))
