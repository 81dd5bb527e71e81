"""Recurrent layers on the host: all of a batch's rows go to our op, in order."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.v1.attention.backend import CommonAttentionMetadata

from vllm_ddtree.host.backend import host_backend
from vllm_ddtree.model_executor.recurrent import OwnRows, RoutedLayer, can_route, route
from vllm_ddtree.ops import native
from vllm_ddtree.ops.recurrent import Inputs, StateBatch, advance


def take_over(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, MambaBase) and can_route(module):
            if host_backend() == "cpp":
                native.load("recurrent")  # now, and not in the first request
            layer = route(module)
            layer.builders += (HostStateBuilder,)
            # Our op stores no state within a chunk, so the scheduler must end one at each to cache.
            layer.get_cache_checkpoint_alignment = lambda: None


@dataclass(slots=True)
class _RowsInOrder(OwnRows):
    batch: StateBatch
    num_accepted: torch.Tensor | None
    num_drafts: torch.Tensor | None

    def run(self, layer: RoutedLayer, inputs: Inputs, out: torch.Tensor) -> None:
        chains = self.num_accepted, self.num_drafts
        advance(layer.state_layer(), inputs, out, self.batch, *chains, backend=host_backend())


class HostStateBuilder:
    """Mixed in ahead of the stock metadata builder."""

    kv_cache_spec: Any
    supports_update_block_table = False

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        num_accepted_tokens: torch.Tensor | None = None,
        num_decode_draft_tokens_cpu: torch.Tensor | None = None,
        fast_build: bool = False,
    ) -> _RowsInOrder:
        common = common_attn_metadata
        batch = StateBatch(
            common.block_table_tensor,
            common.query_start_loc,
            common.seq_lens,
            self.kv_cache_spec.block_size,
            common.max_query_len,
        )
        chains = num_accepted_tokens, num_decode_draft_tokens_cpu
        return _RowsInOrder(common.num_actual_tokens, None, batch, *chains)

    def build_for_cudagraph_capture(self, common_attn_metadata: CommonAttentionMetadata) -> Any:
        return self.build(0, common_attn_metadata)
