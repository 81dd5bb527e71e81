"""What the adapters share whose drafter gives a whole block of depths in one pass."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from vllm.v1.worker.gpu.spec_decode.dflash.speculator import DFlashSpeculator

from vllm_ddtree.spec_decode.propose import tables
from vllm_ddtree.spec_decode.propose.drafter import DrafterProposer
from vllm_ddtree.spec_decode.startup import graphs
from vllm_ddtree.tree import Edges


@dataclass(frozen=True, slots=True)
class Block:
    """A pass of the drafter. Each tensor but the first is [requests, useful depths]."""

    roots: torch.Tensor  # [requests], the token before the block
    rows: torch.Tensor  # of the pass's output
    slots: torch.Tensor
    positions: torch.Tensor  # of the token before each guess
    depths: torch.Tensor  # from 1


class BlockProposer(DrafterProposer, DFlashSpeculator):
    def load_model(self, target_model: nn.Module) -> None:
        super().load_model(target_model)
        mask, embedding = self.parallel_drafting_token_id, tables.embedding_of(self.model)
        tables.check_embedded("the mask token", mask, embedding, self.draft_model_config)
        self._depths = (self.sample_col + 1).view(-1, self.depth)

    def guess(self, output: Any, block: Block) -> Edges:
        raise NotImplementedError

    def _generate_draft(self, num_reqs: int, *args: Any, **kwargs: Any) -> None:
        """Captured whole in the drafter's CUDA graph."""
        each = self.num_query_per_req
        roots = self.input_buffers.input_ids[: num_reqs * each : each]
        self.keep_readable(roots)
        output = self._run_model(*args, **kwargs)
        rows, slots, positions, depths = (
            values.view(-1, self.depth)[:num_reqs, : self.useful_depth]
            for values in (
                self.sample_indices,
                self.sample_idx_mapping,
                self.sample_pos,
                self._depths,
            )
        )
        edges = self.guess(output, Block(roots, rows, slots, positions - 1, depths))
        self.write_trees(edges, slots[:, 0])

    def _num_graph_context_tokens(self, num_reqs: int) -> int:
        return min(num_reqs * (self.budget + 1), graphs.max_step_tokens(self.engine_config))
