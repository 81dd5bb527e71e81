"""Fits the scorer's network by cross-entropy, which makes its scores probabilities."""

import torch

from benchmarks.scorer.examples import Examples
from vllm_ddtree.tree.scorer.layout import HIDDEN
from vllm_ddtree.tree.scorer.reference import logits_of

_BATCH_NODES = 512


def log_chances(weights: torch.Tensor, examples: Examples, nodes: torch.Tensor) -> torch.Tensor:
    """[nodes, most candidates], padded with -inf."""
    sizes, starts = examples.sizes[nodes], (examples.sizes.cumsum(0) - examples.sizes)[nodes]
    places = torch.arange(int(sizes.max()))
    is_real = places < sizes[:, None]
    features = examples.features[(starts[:, None] + places)[is_real]].float()
    padded = torch.full(is_real.shape, -torch.inf)
    return padded.masked_scatter(is_real, logits_of(features, weights)).log_softmax(1)


def fit(examples: Examples, epochs: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    weights = 0.2 * torch.randn(examples.features.shape[1] + 2, HIDDEN, generator=generator)
    optimiser = torch.optim.AdamW([weights.requires_grad_()], weight_decay=0.01)
    order = [torch.randperm(len(examples.sizes), generator=generator) for _ in range(epochs)]
    batches = torch.cat(order).split(_BATCH_NODES)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.02, total_steps=len(batches) + 1)
    for nodes in batches:
        optimiser.zero_grad()
        chances = log_chances(weights, examples, nodes)
        torch.nn.functional.nll_loss(chances, examples.picks[nodes]).backward()
        optimiser.step()
        schedule.step()
    return weights.detach()


def judge(weights: torch.Tensor, examples: Examples) -> tuple[float, float, float]:
    """The cross-entropy; and of each node's best edge, how often it is right and says so."""
    totals = torch.zeros(3)
    for nodes in torch.arange(len(examples.sizes)).split(_BATCH_NODES):
        chances, picks = log_chances(weights, examples, nodes), examples.picks[nodes]
        loss = -chances.gather(1, picks[:, None]).sum()
        best, places = chances.scatter(1, examples.sizes[nodes, None] - 1, -torch.inf).max(1)
        is_right = (places == picks) & (best > -torch.inf)
        totals += torch.stack([loss, is_right.sum(), best.exp().sum()])
    loss, right, said = (totals / len(examples.sizes)).tolist()
    return loss, right, said
