"""The token that the target picks at each node: the one plain vLLM would pick there."""

from collections.abc import Iterator
from typing import TypeAlias

import numpy as np
import torch
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.sample.greedy_argmax import greedy_argmax
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import (
    _iter_request_chunks,
    get_max_chunk_logits,
)

from vllm_ddtree.spec_decode.layout import TreeLayout
from vllm_ddtree.spec_decode.sampling import processors
from vllm_ddtree.spec_decode.sampling.history import NodeHistory
from vllm_ddtree.tree import DraftTree

Rows: TypeAlias = slice | torch.Tensor


def request_chunks(cu_num_logits: np.ndarray, vocab_size: int) -> Iterator[tuple[int, int]]:
    """A quarter of vLLM's chunks: penalties need a second buffer, and the peak costs KV cache."""
    return _iter_request_chunks(cu_num_logits, max(1, get_max_chunk_logits(vocab_size) // 4))


def aligned(chunk: torch.Tensor) -> torch.Tensor:
    """Triton would compile a kernel anew for a chunk that starts off a 16-byte boundary."""
    return chunk.clone() if chunk.data_ptr() % 16 else chunk


class Picker:
    def __init__(self, sampler: Sampler, layout: TreeLayout) -> None:
        # FlashInfer's fused sampler ignores the seeded noise that the proposer ranks by.
        sampler.use_flashinfer = False
        self._sampler = sampler
        self._layout = layout
        self._custom = processors.watch_custom_processors(sampler)

    def has_custom_processor(self, slots: int | np.ndarray) -> bool:
        """Such a processor takes a request's rows as a chain, so it must be given one."""
        return bool(self._custom[:, slots].any())

    def __call__(self, logits: torch.Tensor, batch: InputBatch, tree: DraftTree) -> torch.Tensor:
        """[num_logits]. Only the entries on a request's accepted path are sure to be set."""
        sampler, slots = self._sampler, batch.idx_mapping_np
        if self._layout.backend == "triton" or self.has_custom_processor(slots):
            return self.at_every_node(logits, batch)
        temperatures = sampler.sampling_states.temperature.np[slots]
        if temperatures.any() or sampler.needs_logits_processing[slots].any():
            return self._along_path(logits, batch, tree)
        return greedy_argmax(logits)

    def at_every_node(self, logits: torch.Tensor, batch: InputBatch) -> torch.Tensor:
        """For a GPU, where finding out which nodes the walk reaches would mean waiting for it."""
        starts = batch.cu_num_logits_np
        picks = [
            self._sample(logits, batch, slice(starts[first], starts[end]), slice(first, end))
            for first, end in request_chunks(starts, logits.shape[1])
        ]
        return picks[0] if len(picks) == 1 else torch.cat(picks)

    def _along_path(self, logits: torch.Tensor, batch: InputBatch, tree: DraftTree) -> torch.Tensor:
        """For a CPU: samples one depth at a time, and only where the walk goes."""
        roots, sizes = batch.cu_num_logits_np[:-1], np.diff(batch.cu_num_logits_np)
        tokens = tree.tokens.numpy()[batch.idx_mapping_np]
        parents = tree.parents.numpy()[batch.idx_mapping_np]
        parents[np.arange(1, parents.shape[1] + 1) >= sizes[:, None]] = -1
        picks = np.zeros(len(logits), dtype=np.int64)
        reqs = np.arange(batch.num_reqs)
        nodes = np.zeros_like(reqs)
        while len(reqs):
            rows = roots[reqs] + nodes
            picks[rows] = self._sample(logits, batch, torch.from_numpy(rows), reqs).numpy()
            is_next = (parents[reqs] == nodes[:, None]) & (tokens[reqs] == picks[rows, None])
            goes_on, column = is_next.nonzero()
            reqs, nodes = reqs[goes_on], column + 1
        return torch.from_numpy(picks)

    def _sample(
        self, logits: torch.Tensor, batch: InputBatch, rows: Rows, reqs: slice | np.ndarray
    ) -> torch.Tensor:
        sampler, slots = self._sampler, batch.idx_mapping_np[reqs]
        input_rows = batch.logits_indices[rows]
        row_slots = aligned(batch.expanded_idx_mapping[rows])
        nodes = aligned(batch.expanded_local_pos[rows])
        if processors.needs_history(sampler, slots):
            history = NodeHistory.of_rows(
                sampler.req_states,
                row_slots,
                input_rows,
                nodes,
                batch.input_ids,
                self._layout.ancestors,
                width=int(np.diff(batch.cu_num_logits_np).max()),
            )
            sampler = processors.with_history(sampler, slots, history)
        picks, _ = sampler.sample(
            logits[rows],
            row_slots,
            aligned(batch.idx_mapping[reqs]),
            slots,
            batch.positions[input_rows],
            batch.input_ids[input_rows],
            nodes,
            batch.seq_lens_cpu_upper_bound.numpy()[reqs],
        )
        return picks
