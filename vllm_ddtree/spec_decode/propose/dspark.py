"""The adapter for DSpark, whose Markov head adds a bias from the parent to each depth's logits.

A bias covers the whole vocabulary, so only a beam of the likeliest tokens at a depth get children.
"""

import torch
from torch import nn
from vllm.v1.worker.gpu.spec_decode.dspark.speculator import DSparkSpeculator

from vllm_ddtree.spec_decode.observe import timing
from vllm_ddtree.spec_decode.propose.block import Block
from vllm_ddtree.spec_decode.propose.dflash import MarginalProposer
from vllm_ddtree.spec_decode.propose.draft_head import DraftHead, Ranker
from vllm_ddtree.tree import Candidates, Edges, conditional_edges
from vllm_ddtree.tree.beam import advance_beam

_BEAM = 4
_MAX_CHILDREN = 32


class DSparkProposer(MarginalProposer, DSparkSpeculator):
    def load_model(self, target_model: nn.Module) -> None:
        super().load_model(target_model)
        config = self.draft_model_config.hf_text_config
        # Without a Markov head, this is a DFlash drafter under DSpark's name.
        self._is_markov = getattr(config, "markov_rank", None) != 0
        if self._is_markov:
            columns = range(getattr(config, "draft_vocab_size", None) or config.vocab_size)
            self._rank = Ranker(self.model, columns, self.target_config, self.backend)
        else:
            self.head = DraftHead(self.model, self.target_config, self.backend)

    def guess(self, output: torch.Tensor, block: Block) -> Edges:
        if not self._is_markov:
            return super().guess(output, block)
        num_reqs, num_depths = block.rows.shape
        hidden_states = output[block.rows]
        base = self._base_logits(hidden_states.flatten(0, 1)).unflatten(0, (num_reqs, num_depths))
        width, k = min(_BEAM, self.budget), min(_MAX_CHILDREN, self.fan_out)
        # The root fills the first beam, but only its first copy has a chance.
        beam = block.roots[:, None].expand(-1, width)
        reach = base.new_full((num_reqs, width), -torch.inf, dtype=torch.float32)
        reach[:, 0].fill_(0)
        slots = block.slots[:, :1].expand(-1, width).flatten()
        noise = self.noise(slots, block.positions[:, :1].expand(-1, width).flatten().contiguous())
        state, lists, parents = None, [], []
        for depth in range(num_depths):
            hidden = hidden_states[:, depth, None].expand(-1, width, -1).flatten(0, 1)
            embedded, state = self._markov_step(beam.clamp(min=0).flatten(), hidden, state)
            logits = self.model.markov_bias(embedded).unflatten(0, (num_reqs, width))
            logits = (logits + base[:, depth, None]).flatten(0, 1)
            if hasattr(self.model, "apply_output_logit_transform"):
                logits = self.model.apply_output_logit_transform(logits)
            lists.append(self._rank(logits, k, noise))
            with timing.part("grow"):
                beam, reach, sources = advance_beam(lists[-1], reach)
            parents.append(beam)
            state = None if state is None else state[sources]
            noise.positions = noise.positions + 1
        with timing.part("grow"):
            by_depth = zip(*(found.tensors for found in lists), strict=True)
            fields = (
                torch.stack([f.view(num_reqs, width, -1) for f in each], 1) for each in by_depth
            )
            scores, tokens, log_totals = (field.flatten(0, 2) for field in fields)
            found = Candidates(scores, tokens, log_totals.flatten())
            return conditional_edges(found, torch.stack(parents, 1), backend=self.backend)

    def _base_logits(self, hidden_states: torch.Tensor) -> torch.Tensor:
        logits = self.model.compute_draft_logits(hidden_states)
        if self._draft_topk is None:
            return logits
        values, columns = logits.topk(self._draft_topk)
        return logits.fill_(-torch.inf).scatter_(1, columns, values)
