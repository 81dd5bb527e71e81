"""Moves the KV of accepted nodes to consecutive slots, in every target layer of this rank."""

from collections.abc import Mapping

import torch
from torch import nn
from vllm.v1.kv_cache_interface import KVCacheConfig

from vllm_ddtree.ops.backend import Backend
from vllm_ddtree.ops.compaction import CacheTable, compact_kv
from vllm_ddtree.spec_decode.caches import by_token
from vllm_ddtree.spec_decode.commit import State
from vllm_ddtree.spec_decode.step import TreeStep


class PagedKV(State):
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
        # vLLM binds all at once, so the first layer tells.
        if self._layers and self._layers[0].kv_cache is not self._bound:
            self._bound = self._layers[0].kv_cache
            caches = [by_token(layer.kv_cache) for layer in self._layers]
            self._table = CacheTable(caches, self._groups)

    def commit(self, step: TreeStep) -> None:
        assert step.accepted is not None
        self.follow_caches()
        if self._table is not None:
            compact_kv(
                self._table,
                step.slot_mappings,
                step.starts,
                step.accepted.source_rows,
                step.accepted.num_sampled,
                backend=self._backend,
            )
