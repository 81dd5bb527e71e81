"""The proposer with no drafter: trees from the request's text and recycled predictions alone."""

from typing import Any

import torch
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator
from vllm.v1.worker.gpu.states import RequestState

from vllm_ddtree.spec_decode.propose.own_graphs import GrowsInOwnGraph


class ContextProposer(GrowsInOwnGraph, BaseSpeculator):
    def __init__(
        self, vllm_config: VllmConfig, device: torch.device, req_states: RequestState
    ) -> None:
        super().__init__(vllm_config, device, req_states)
        self._slots = torch.full_like(self.spine_only, -1, dtype=torch.int64)
        self.seeds = torch.zeros_like(self._slots)
        self.temperature = torch.zeros_like(self._slots, dtype=torch.float32)

    def init_cudagraph_manager(self, cudagraph_mode: CUDAGraphMode) -> None:
        self.plan_growth(cudagraph_mode)

    def capture(self) -> None:
        self._slots.fill_(-1)
        self.capture_growth()

    def draft(
        self,
        input_batch: InputBatch,
        attn_metadata: Any,
        slot_mappings: Any,
        last_hidden_states: Any,
        aux_hidden_states: Any,
        num_sampled: Any,
        num_rejected: Any,
        last_sampled: Any,
        next_prefill_tokens: Any,
        temperature: torch.Tensor,
        seeds: torch.Tensor,
        **unused: Any,
    ) -> int:
        num_reqs = input_batch.num_reqs
        if self.width:
            self._slots.fill_(-1)[:num_reqs] = input_batch.idx_mapping
            self.temperature.copy_(temperature)
            self.seeds.copy_(seeds)
            self.run_growth(num_reqs)
        return num_reqs

    def grow(self, num_reqs: int) -> None:
        self.write_trees(None, self._slots[:num_reqs])
