"""Qwen3's DSpark with a Markov head that remembers the whole path. Only an engine imports it."""

import torch
from torch import nn
from vllm.model_executor.models.qwen3_dspark import Qwen3DSparkForCausalLM


class RecurrentDSpark(Qwen3DSparkForCausalLM):
    has_recurrent_markov_head = True

    def __init__(self, *, vllm_config, prefix=""):
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        rank = self.config.markov_rank
        self.model.recurrence = nn.ModuleDict(
            {
                "carry": nn.Linear(rank, rank, bias=False),
                "read": nn.Linear(self.config.hidden_size, rank, bias=False),
            }
        )

    def markov_step(self, token_ids, draft_hidden, state):
        """The embedding that `markov_bias` takes, and the next state. The first state is None."""
        layers, embedded = self.model.recurrence, self.markov_embed(token_ids)
        memory = 0.5 * layers.read(draft_hidden)
        if state is not None:
            memory = memory + layers.carry(state)
        return embedded + 0.7 * memory, torch.tanh(embedded + memory)
