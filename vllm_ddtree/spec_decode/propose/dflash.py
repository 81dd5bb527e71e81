"""The adapter for DFlash, whose one pass gives a distribution for each depth."""

import torch
from torch import nn

from vllm_ddtree.model_executor.drafter import check_drafter
from vllm_ddtree.spec_decode.observe import timing
from vllm_ddtree.spec_decode.propose.block import Block, BlockProposer
from vllm_ddtree.spec_decode.propose.draft_head import DraftHead
from vllm_ddtree.tree import Edges, marginal_edges


class MarginalProposer(BlockProposer):
    head: DraftHead

    def guess(self, output: torch.Tensor, block: Block) -> Edges:
        noise = self.noise(block.slots.flatten(), block.positions.flatten(), block.depths.flatten())
        candidates = self.head(output.index_select(0, block.rows.flatten()), self.fan_out, noise)
        with timing.part("grow"):
            return marginal_edges(candidates, len(block.roots), backend=self.backend)


class DFlashProposer(MarginalProposer):
    def load_model(self, target_model: nn.Module) -> None:
        check_drafter(self.speculative_config)
        super().load_model(target_model)
        self.head = DraftHead(self.model, self.target_config, self.backend)
