"""The persistent buffers that say which rows of a step are whose ancestors."""

from dataclasses import fields

import torch
from vllm.utils.math_utils import cdiv
from vllm.v1.worker.gpu.input_batch import InputBatch

from vllm_ddtree.ops.backend import Backend
from vllm_ddtree.spec_decode.observe import timing
from vllm_ddtree.spec_decode.step import TreeStep
from vllm_ddtree.spec_decode.verify.attention.builder import count_tree_requests
from vllm_ddtree.tree import DraftTree, lay_out


class TreeLayout:
    def __init__(
        self, max_num_tokens: int, budget: int, device: torch.device, backend: Backend
    ) -> None:
        self._backend = backend
        words = cdiv(budget + 1, 32)
        self.ancestors = torch.zeros(max_num_tokens, words, dtype=torch.int32, device=device)
        # Dummy runs and captures read whatever is here, and every mask includes the root.
        self.ancestors[:, 0] = 1
        self.parent_rows = torch.full((max_num_tokens,), -1, dtype=torch.int32, device=device)

    def begin(self, batch: InputBatch, tree: DraftTree, fallbacks: list[str]) -> TreeStep:
        rows = batch.num_tokens_after_padding
        return TreeStep(
            **{field.name: getattr(batch, field.name) for field in fields(batch)},
            tree=tree,
            ancestors=self.ancestors[:rows],
            parent_rows=self.parent_rows[:rows],
            fallbacks=fallbacks,
        )

    @timing.part("layout")
    def write(self, step: TreeStep) -> None:
        """Put the trees' tokens, positions by depth and masks into the step's inputs."""
        if count_tree_requests(step.query_start_loc_np, step.tree.budget + 1)[0]:
            lay_out(
                step.tree,
                step.idx_mapping,
                step.starts,
                step.cu_num_logits,
                step.input_ids,
                step.positions,
                step.ancestors,
                step.parent_rows,
                backend=self._backend,
            )
