"""The adapter for XPress: its refined chain, with siblings from the logits before refining."""

import torch
from torch import nn
from vllm.v1.worker.gpu.spec_decode.xpress.speculator import XPressSpeculator

from vllm_ddtree.spec_decode.observe import timing
from vllm_ddtree.spec_decode.propose.block import Block, BlockProposer
from vllm_ddtree.spec_decode.propose.draft_head import Ranker
from vllm_ddtree.tree import Edges, conditional_edges

_LEAD = 0.01  # of the chain's logit over the next best, at the least
_SUREST = 1e-4  # of the probability is left to the siblings


class XPressProposer(BlockProposer, XPressSpeculator):
    def load_model(self, target_model: nn.Module) -> None:
        super().load_model(target_model)
        columns = range(self.draft_model_config.get_vocab_size())
        self._rank = Ranker(self.model, columns, self.target_config, self.backend)

    def guess(self, output: torch.Tensor, block: Block) -> Edges:
        (num_reqs, depth), each = block.rows.shape, self.num_query_per_req
        hidden_states = output[: num_reqs * each].view(num_reqs, each, -1)
        base = self.model.compute_draft_logits(hidden_states)
        chain, refined = self.model.model.xpress_head.jacobi_refine_greedy(
            base, hidden_states, block.roots, block.roots, self.num_jacobi_passes, True
        )
        # The refined logits come without their tokens, but the best of them is the chain's.
        trust = refined.view(num_reqs, each - 1, -1)[:, :depth].float().softmax(2).amax(2, True)
        chain = chain[:, :depth, None]
        logits = base[:, 1 : depth + 1].float().scatter(2, chain, -torch.inf)
        favoured = logits.logsumexp(2, True) + trust.logit(_SUREST)
        logits.scatter_(2, chain, favoured.maximum(logits.amax(2, True) + _LEAD))
        noise = self.noise(block.slots.flatten(), block.positions.flatten())
        candidates = self._rank(logits.flatten(0, 1), self.fan_out, noise)
        with timing.part("grow"):
            return conditional_edges(candidates, chain, backend=self.backend)
