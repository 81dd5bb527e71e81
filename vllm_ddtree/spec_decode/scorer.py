"""The scorer: walks each tree by the target's picks, then makes the step look like a chain."""

from typing import Any

import torch
from vllm.config import SpeculativeConfig
from vllm.config.model import PROCESSED_LOGPROBS_MODES
from vllm.v1.outputs import LogprobsTensors
from vllm.v1.worker.gpu.input_batch import InputBatch, get_num_sampled_and_rejected
from vllm.v1.worker.gpu.metrics.logits import get_num_nans
from vllm.v1.worker.gpu.sample.output import SamplerOutput, SamplingMaskTensors
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler

from vllm_ddtree.spec_decode.layout import TreeLayout, query_start_loc
from vllm_ddtree.spec_decode.sampling.picker import Picker, aligned, request_chunks
from vllm_ddtree.tree import Accepted, DraftTree, accept


class TreeScorer(RejectionSampler):
    def __init__(
        self, sampler: Sampler, spec: SpeculativeConfig, tree: DraftTree, layout: TreeLayout
    ) -> None:
        super().__init__(sampler, spec, tree.tokens.device)
        self.tree = tree
        self.backend = layout.backend
        self.picker = Picker(sampler, layout)
        # The last walk, which the runner takes to commit it.
        self.accepted: Accepted | None = None

    def __call__(
        self, logits: torch.Tensor, input_batch: InputBatch, draft_logits: Any = None
    ) -> SamplerOutput:
        batch = input_batch
        num_nans = get_num_nans(logits) if self.sampler.compute_nans else None
        self.accepted = accepted = accept(
            self.tree,
            self.picker(logits, batch, self.tree),
            batch.idx_mapping,
            query_start_loc(batch),
            batch.cu_num_logits,
            batch.num_tokens,
            backend=self.backend,
        )
        # From here on a request's first rows are its accepted path, at consecutive positions.
        batch.positions[: batch.num_tokens] = batch.positions.index_select(0, accepted.source_rows)
        logprobs, sampling_mask = self._describe_path(logits, batch, accepted)
        num_sampled, num_rejected = get_num_sampled_and_rejected(
            accepted.num_sampled,
            batch.seq_lens,
            batch.cu_num_logits,
            batch.idx_mapping,
            self.sampler.req_states.prefill_len.gpu,
        )
        return SamplerOutput(
            accepted.tokens, logprobs, num_nans, num_sampled, num_rejected, sampling_mask
        )

    def _describe_path(
        self, logits: torch.Tensor, batch: InputBatch, accepted: Accepted
    ) -> tuple[LogprobsTensors | None, SamplingMaskTensors | None]:
        """Logprobs and sampling masks, by vLLM's code for chains, if any request wants them."""
        sampler, starts = self.sampler, batch.cu_num_logits_np
        dims = sampler.get_logprobs_dims(batch.idx_mapping_np)
        if dims is None and not sampler.return_sampling_mask:
            return None, None
        wants_processed = sampler.logprobs_mode in PROCESSED_LOGPROBS_MODES
        input_rows = accepted.source_rows[batch.logits_indices]
        shifts = input_rows - batch.logits_indices
        logits_rows = torch.arange(len(logits), device=logits.device) + shifts
        most_kept = int(sampler.sampling_states.top_k.np[batch.idx_mapping_np].max())
        logprobs, masks = [], []
        for first, end in request_chunks(starts, logits.shape[1]):
            reqs, rows = slice(first, end), slice(starts[first], starts[end])
            cu_num_logits = batch.cu_num_logits[first : end + 1] - int(rows.start)
            row_slots = aligned(batch.expanded_idx_mapping[rows])
            num_sampled = aligned(accepted.num_sampled[reqs])
            processed = raw = logits[logits_rows[rows]]
            if wants_processed or sampler.return_sampling_mask:
                processed = sampler.apply_sampling_params(
                    raw,
                    row_slots,
                    aligned(batch.idx_mapping[reqs]),
                    batch.idx_mapping_np[reqs],
                    batch.positions[batch.logits_indices[rows]],
                    batch.input_ids[input_rows[rows]],
                    aligned(batch.expanded_local_pos[rows]),
                    batch.seq_lens_cpu_upper_bound.numpy()[reqs],
                )
            if dims is not None:
                chunk = self._get_logprobs_tensors(
                    aligned(accepted.tokens[reqs]),
                    num_sampled,
                    processed if wants_processed else raw,
                    cu_num_logits,
                    starts[first : end + 1] - rows.start,
                    row_slots,
                    dims,
                )
                logprobs.append(chunk)
            if sampler.return_sampling_mask:
                width = accepted.tokens.shape[1]
                chunk = SamplingMaskTensors.from_logits(
                    processed, cu_num_logits, num_sampled, most_kept, width
                )
                masks.append(chunk)
        return (
            LogprobsTensors.cat(logprobs, starts.tolist()) if logprobs else None,
            SamplingMaskTensors.cat(masks) if masks else None,
        )
