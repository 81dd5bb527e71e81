"""Splits a batch between the tree op and a recurrent layer's stock core.

Requests with drafts come first in a batch, and go to the op. The others are decoded or prefilled
as if there were no speculation, since a commit leaves every state as plain decoding would.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from vllm.config import VllmConfig
from vllm.v1.attention.backend import AttentionCGSupport, CommonAttentionMetadata

from vllm_ddtree.model_executor.recurrent import OwnRows, RoutedLayer, can_route, route
from vllm_ddtree.ops.backend import Backend
from vllm_ddtree.ops.recurrent import Inputs, StateBatch, verify
from vllm_ddtree.spec_decode.startup.support import refuse
from vllm_ddtree.spec_decode.verify.attention.builder import skip_requests, without_speculation
from vllm_ddtree.spec_decode.verify.layout import TreeLayout


def check_recurrent_layer(layer: nn.Module) -> None:
    if not can_route(layer):
        setting = f"the target's {type(layer).__name__} layers"
        raise refuse(setting, "they take a step's rows in order", "pick another target")


def route_trees(
    layers: Mapping[str, nn.Module],
    layout: TreeLayout,
    max_rows: int,
    dtype: torch.dtype,
    backend: Backend,
) -> dict[str, RoutedLayer]:
    """Give each layer its `record`, which is allocated now so that vLLM's profile counts it."""
    routed = {name: route(layer) for name, layer in layers.items()}
    for layer in routed.values():
        layer.builders = (TreeStateBuilder, *layer.builders)
        layer.stock_config = without_speculation  # one state a request, and none for each draft
        layer.tree_layout, layer.tree_backend = layout, backend
        size = max_rows, layer.recurrence.record_size
        layer.record = layout.ancestors.new_zeros(size, dtype=dtype)
    return routed


@dataclass(slots=True)
class _TreeRows(OwnRows):
    batch: StateBatch

    def run(self, layer: RoutedLayer, inputs: Inputs, out: torch.Tensor) -> None:
        verify(
            layer.state_layer(),
            inputs,
            out,
            layer.record,
            self.batch,
            layer.tree_layout.parent_rows,
            layer.tree_layout.ancestors,
            backend=layer.tree_backend,
        )


class TreeStateBuilder:
    """Mixed in ahead of the stock metadata builder."""

    kv_cache_spec: Any
    checkpoint_builder: Any
    mamba_aligned_state_indices: torch.Tensor | None  # vLLM sets it each step, where it exists
    supports_update_block_table = False

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: VllmConfig, device: Any
    ) -> None:
        self._stock.__init__(kv_cache_spec, layer_names, without_speculation(vllm_config), device)
        # Where the scheduler expects a prompt's checkpoint depends on the drafter.
        self.checkpoint_builder.vllm_config = vllm_config

    @property
    def _stock(self) -> Any:
        return super()

    @classmethod
    def get_cudagraph_support(cls, vllm_config: VllmConfig, kv_cache_spec: Any) -> Any:
        return AttentionCGSupport.UNIFORM_BATCH

    def bind_mrv2_graph_inputs(self, state_indices: torch.Tensor, num_accepted_tokens: Any) -> None:
        self._stock.bind_mrv2_graph_inputs(state_indices, None)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        num_accepted_tokens: torch.Tensor | None = None,
        num_decode_draft_tokens_cpu: torch.Tensor | None = None,
        fast_build: bool = False,
    ) -> Any:
        drafts = num_decode_draft_tokens_cpu
        num_trees = 0 if drafts is None else int((drafts.numpy() > 0).sum())
        return self._split(common_attn_metadata, num_trees)

    def build_for_cudagraph_capture(self, common_attn_metadata: CommonAttentionMetadata) -> Any:
        common = common_attn_metadata
        if common.num_actual_tokens > common.num_reqs:
            return self._split(common, common.num_reqs)
        return self._stock.build_for_cudagraph_capture(common)

    def _split(self, common: CommonAttentionMetadata, num_trees: int) -> Any:
        if num_trees == 0:
            return self._stock.build(0, common)
        starts = common.query_start_loc_cpu.numpy()
        num_tokens, rest = int(starts[num_trees]), None
        if num_tokens < starts[common.num_reqs]:
            if (blocks := getattr(self, "mamba_aligned_state_indices", None)) is not None:
                # A copy, since Mamba2's builder moves these to the front of the same buffer.
                self.mamba_aligned_state_indices = blocks[num_trees:].clone()
            rest = self._stock.build(0, skip_requests(common, num_trees, num_tokens))
        batch = StateBatch(
            common.block_table_tensor,
            common.query_start_loc[: num_trees + 1],
            common.seq_lens[:num_trees],
            self.kv_cache_spec.block_size,
            int((starts[1 : num_trees + 1] - starts[:num_trees]).max()),
        )
        return _TreeRows(num_tokens, rest, batch)
