"""The persistent buffers that say which rows of a step are whose ancestors."""

import torch
from vllm.utils.math_utils import cdiv
from vllm.v1.worker.gpu.input_batch import InputBatch

from vllm_ddtree.ops.backend import Backend
from vllm_ddtree.tree import DraftTree, lay_out


class TreeLayout:
    def __init__(
        self, max_num_tokens: int, budget: int, device: torch.device, backend: Backend
    ) -> None:
        self.backend = backend
        words = cdiv(budget + 1, 32)
        self.ancestors = torch.zeros(max_num_tokens, words, dtype=torch.int32, device=device)
        # Dummy runs and captures read whatever is here, and every mask includes the root.
        self.ancestors[:, 0] = 1
        self.parent_rows = torch.full((max_num_tokens,), -1, dtype=torch.int32, device=device)

    def write(self, tree: DraftTree, idx_mapping: torch.Tensor, batch: InputBatch) -> None:
        """Put the trees' tokens, positions by depth and masks into the step's inputs."""
        lay_out(
            tree,
            idx_mapping,
            query_start_loc(batch),
            batch.cu_num_logits,
            batch.input_ids,
            batch.positions,
            self.ancestors[: batch.num_tokens_after_padding],
            self.parent_rows[: batch.num_tokens_after_padding],
            backend=self.backend,
        )


def query_start_loc(batch: InputBatch) -> torch.Tensor:
    """Without the requests that pad a batch for its graph."""
    return batch.query_start_loc[: batch.num_reqs + 1]
