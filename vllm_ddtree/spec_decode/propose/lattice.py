"""The adapter for drafters that score a few tokens at each depth, after each of the last's."""

from typing import Any

import torch
from torch import nn
from vllm.v1.worker.gpu.spec_decode.dflash2.speculator import DFlash2Speculator
from vllm.v1.worker.gpu.spec_decode.dspine.speculator import DSpineSpeculator
from vllm.v1.worker.gpu.spec_decode.lilicorr.speculator import LiLiCorrSpeculator

from vllm_ddtree.spec_decode.observe import timing
from vllm_ddtree.spec_decode.propose import tables
from vllm_ddtree.spec_decode.propose.block import Block, BlockProposer
from vllm_ddtree.tree import Edges, conditional_edges, top_candidates


class DFlash2Proposer(BlockProposer, DFlash2Speculator):
    def guess(self, output: Any, block: Block) -> Edges:
        num_reqs, depth = block.rows.shape
        # [R, L, K], and [R, L, K parents, K].
        tokens, scores = (part[:, :depth] for part in self._prepare_candidates(output, num_reqs))
        with timing.part("rank"):
            ids = tokens[:, :, None].expand_as(scores).reshape(-1, self.top_k).contiguous()
            is_padding = ids >= self.target_config.get_vocab_size()
            logits = scores.reshape_as(ids).masked_fill(is_padding, -torch.inf)
            slots, positions = (
                values[:, :, None].expand_as(tokens).flatten()
                for values in (block.slots, block.positions)
            )
            noise = self.noise(slots, positions.contiguous())
            lists = top_candidates(logits, self.top_k, noise, token_ids=ids, backend=self.backend)
        with timing.part("grow"):
            return conditional_edges(lists, tokens, backend=self.backend)


class DSpineProposer(DFlash2Proposer, DSpineSpeculator):
    pass


class LiLiCorrProposer(DFlash2Proposer, LiLiCorrSpeculator):
    def load_model(self, target_model: nn.Module) -> None:
        super().load_model(target_model)
        # It embeds its own candidates, out of our reach, with the target's table.
        config = self.draft_model_config
        last = min(config.get_vocab_size(), self.model.lm_head.num_embeddings) - 1
        tables.check_embedded("the last token", last, self.target_embeddings, config)
