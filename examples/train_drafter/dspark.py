"""The DSpark drafter: a DFlash backbone, and a Markov head that knows the previous token."""

import torch
from torch import nn

from examples.train_drafter.drafter import Drafter
from examples.train_drafter.layers import Config, Mlp, Norm, linear

_TOKENS_AT_ONCE = 4096  # when the tables are written


def make_config(backbone: Config, markov_rank: int) -> Config:
    return backbone | {
        "architectures": ["Qwen3DSparkModel"],
        **backbone["dflash_config"],  # published DSpark configs have these at the top
        "markov_rank": markov_rank,
        # As in DFlash, a mask predicts its own position. vLLM's default is the next one.
        "sample_from_anchor": False,
    }


class _MarkovHead(nn.Module):
    """vLLM adds `w2 @ w1[previous token]` to the logits, from two tables with a row a token.

    A short run meets most tokens too seldom to learn their rows. So w1 is learned as a function of
    the target's embedding and w2 as a projection of its head, and similar tokens learn together.
    """

    def __init__(self, config: Config) -> None:
        super().__init__()
        hidden, rank = config["hidden_size"], config["markov_rank"]
        self.norm, self.mlp = Norm(hidden, config), Mlp(config)
        self.narrow = linear(hidden, rank, std=hidden**-0.5)
        self.widen = linear(rank, hidden, std=0.0)  # so that training starts from the backbone

    def encode(self, embedded: torch.Tensor) -> torch.Tensor:
        """Rows of w1."""
        x = self.norm(embedded)
        return self.narrow(x + self.mlp(x))


class DSparkDrafter(Drafter):
    def __init__(self, config: Config, embedding: torch.Tensor, head: torch.Tensor) -> None:
        super().__init__(config, embedding)
        self.head = head.detach()
        self.markov_head = _MarkovHead(config).to(embedding.device)

    def inherit(self, backbone: Drafter) -> None:
        weights = backbone.state_dict()
        self.load_state_dict(self.state_dict() | weights)
        self.inherited = set(weights)
        self.fc.requires_grad_(False)

    def forward(
        self, tokens: torch.Tensor, features: torch.Tensor, roots: torch.Tensor
    ) -> torch.Tensor:
        distinct, where = self.parents(tokens, roots).unique(return_inverse=True)
        bias = self.markov_head.widen(self.markov_head.encode(self.embedding[distinct]))
        return super().forward(tokens, features, roots) + bias.float()[where]

    def tensors(self) -> dict[str, torch.Tensor]:
        markov = self.markov_head
        w1 = [markov.encode(rows) for rows in self.embedding.split(_TOKENS_AT_ONCE)]
        w2 = [rows.float() @ markov.widen.weight for rows in self.head.split(_TOKENS_AT_ONCE)]
        return {
            **{n: v for n, v in self.state_dict().items() if not n.startswith("markov_head.")},
            "markov_head.markov_w1.weight": torch.cat(w1),
            "markov_head.markov_w2.weight": torch.cat(w2),
        }
