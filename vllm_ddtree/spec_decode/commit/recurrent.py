"""Replays the accepted paths into the states and windows of this rank's recurrent layers."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.worker.gpu.model_states.mamba_hybrid import MambaHybridModelState

from vllm_ddtree.model_executor.recurrent import RoutedLayer
from vllm_ddtree.ops.backend import Backend
from vllm_ddtree.ops.recurrent import Recurrence, StateTable, commit
from vllm_ddtree.spec_decode.commit import State
from vllm_ddtree.spec_decode.step import TreeStep


class RecurrentStates(State):
    def __init__(
        self,
        layers: Mapping[str, RoutedLayer],
        kv_cache_config: KVCacheConfig,
        block_tables: Sequence[torch.Tensor],  # by group, in the batch's order
        backend: Backend,
    ) -> None:
        # Layers that are alike share a launch. In the published models, all are.
        self._kinds: dict[tuple[Recurrence, int], list[tuple[RoutedLayer, torch.Tensor]]]
        self._kinds = defaultdict(list)
        for group, blocks in zip(kv_cache_config.kv_cache_groups, block_tables, strict=True):
            for layer in (layers[name] for name in group.layer_names if name in layers):
                self._kinds[layer.recurrence, group.block_size].append((layer, blocks))
        self._first = next(iter(layers.values()))
        self._backend = backend
        self._tables: list[StateTable] = []
        self._bound: object = None

    def follow_caches(self) -> None:
        # vLLM binds all at once, so the first layer tells.
        if self._first.kv_cache is not self._bound:
            self._bound = self._first.kv_cache
            self._tables = [
                StateTable(
                    [layer.state_layer() for layer, _ in members],
                    [layer.record for layer, _ in members],
                    [blocks for _, blocks in members],
                    block_size,
                )
                for (_, block_size), members in self._kinds.items()
            ]

    def commit(self, step: TreeStep) -> None:
        assert step.accepted is not None
        self.follow_caches()
        count = step.num_trees
        for table in self._tables:
            commit(
                table,
                step.starts[: count + 1],
                step.seq_lens[:count],
                step.accepted.source_rows,
                step.accepted.num_sampled,
                backend=self._backend,
            )


class CommittedModelState(MambaHybridModelState):
    """vLLM picks among a chain's states by the count accepted. After a commit there is only one."""

    def postprocess_state(
        self,
        idx_mapping: torch.Tensor,
        num_sampled: torch.Tensor | int,
        num_computed_tokens: torch.Tensor | None = None,
    ) -> None:
        if self.prefix_caching and num_computed_tokens is not None:
            # Each request's state is in the block of its last token.
            columns = torch.sub(num_computed_tokens, 1, out=self._mamba_state_idx_gpu)
            columns.floor_divide_(self.cache_config.mamba_block_size)
