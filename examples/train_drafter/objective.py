"""What the drafter learns: the target's distribution at each depth, from whitened features."""

from collections.abc import Sequence

import torch

from examples.train_drafter.student import Student
from examples.train_drafter.target import Answer

_OUTLIERS = 32  # directions of the features that whitening damps
_FREQUENT, _DRAWN = 1024, 768  # tokens in the softmax, beside those of the text itself
_COLDEST = 0.45  # greedy answers still teach the runners-up, which fill a tree's side branches


class Whitening:
    """Evens out the few huge directions of the target's hidden states, which stall training."""

    def __init__(self, answers: Sequence[Answer], device: torch.device) -> None:
        sample = answers[:: max(1, len(answers) // 64)]
        x = torch.cat([answer.features[answer.prompt_len :] for answer in sample])
        x = x.to(device).float()
        self.scale = x.square().mean(0).clamp(min=1e-12).rsqrt()
        rank = min(_OUTLIERS + 1, *x.shape)
        _, values, vectors = torch.svd_lowrank(x * self.scale, q=min(2 * rank, *x.shape), niter=3)
        self.directions = vectors[:, :rank]
        self.damping = 1 - values[rank - 1] / values[:rank].clamp(min=1e-12)

    def __call__(self, features: torch.Tensor) -> torch.Tensor:
        return self._damp(features * self.scale)

    def fold_into(self, weight: torch.Tensor) -> torch.Tensor:
        """The weight that does to raw features what `weight` does to whitened ones."""
        return self._damp(weight) * self.scale

    def _damp(self, x: torch.Tensor) -> torch.Tensor:
        with torch.autocast(x.device.type, enabled=False):  # a difference of large numbers
            return x - (x @ self.directions * self.damping) @ self.directions.T


class Objective:
    """Cross-entropy over a sample of the vocabulary: all of it would cost more than the drafter."""

    def __init__(self, answers: Sequence[Answer], head: torch.Tensor) -> None:
        self.head, self.whitening = head, Whitening(answers, head.device)
        written = torch.cat([answer.tokens[answer.prompt_len :] for answer in answers])
        counts = written.bincount(minlength=len(head)).float()
        self.frequent = counts.topk(min(_FREQUENT, len(head))).indices
        # Two thirds of the draws go to rarer tokens of the answers, the rest to any token.
        rare = counts.index_fill(0, self.frequent, 0).sqrt()
        self.draw_odds = 2 * rare / rare.sum().clamp(min=1) + 1 / len(head)

    def __call__(self, drafter: Student, answer: Answer) -> torch.Tensor:
        device = self.head.device
        drawn = self.draw_odds.multinomial(_DRAWN, replacement=True)
        head = self.head[torch.cat([self.frequent, answer.tokens, drawn]).unique().to(device)]
        teacher = (answer.final.to(head) @ head.T).float() / max(answer.temperature, _COLDEST)

        roots = torch.randperm(answer.num_roots)[: drafter.roots_per_answer].to(device)
        features = answer.features.to(device)
        features = self.whitening(features) if drafter.learns_fc else features.float()
        hidden = drafter(answer.tokens.to(device), features, answer.prompt_len + roots)
        student = (hidden @ head.T).log_softmax(-1, dtype=torch.float32)

        depths = torch.arange(drafter.depth, device=device)
        rows = roots[:, None] + depths
        losses = -(teacher.softmax(-1)[rows.clamp(max=answer.num_roots - 1)] * student).sum(-1)
        weights = (-depths / 3).softmax(0)  # an early miss costs the whole path
        return (losses * weights * (rows < answer.num_roots)).sum() / drafter.roots_per_answer
