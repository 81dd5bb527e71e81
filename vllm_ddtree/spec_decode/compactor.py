"""Moves the KV of accepted nodes to consecutive slots, in every target layer of this rank."""

from collections.abc import Mapping

import torch
from torch import nn
from vllm.v1.kv_cache_interface import KVCacheConfig

from vllm_ddtree.ops.backend import Backend
from vllm_ddtree.ops.compaction import CacheTable, compact_kv
from vllm_ddtree.spec_decode.attention.views import by_token
from vllm_ddtree.tree import Accepted


class Compactor:
    def __init__(
        self, layers: Mapping[str, nn.Module], kv_cache_config: KVCacheConfig, backend: Backend
    ) -> None:
        members = [
            (layers[name], group_id)
            for group_id, group in enumerate(kv_cache_config.kv_cache_groups)
            for name in group.layer_names
            if name in layers
        ]
        self._layers = [layer for layer, _ in members]
        self._groups = [group_id for _, group_id in members]
        self._backend = backend
        self._table: CacheTable | None = None
        self._bound: torch.Tensor | None = None

    def follow_caches(self) -> None:
        """vLLM may bind the caches anew, all at once. Catching up waits for the device."""
        if self._layers and self._layers[0].kv_cache is not self._bound:
            self._bound = self._layers[0].kv_cache
            caches = [by_token(layer.kv_cache) for layer in self._layers]
            self._table = CacheTable(caches, self._groups)

    def __call__(
        self, accepted: Accepted, slot_mappings: torch.Tensor, query_start_loc: torch.Tensor
    ) -> None:
        self.follow_caches()
        if self._table is None:
            return
        compact_kv(
            self._table,
            slot_mappings,
            query_start_loc,
            accepted.source_rows,
            accepted.num_sampled,
            backend=self._backend,
        )
