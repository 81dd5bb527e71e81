"""How far the proposer trusts the sampler's noise when it guesses the target's pick."""

import torch


def noise_weights(
    temperature: torch.Tensor,  # [N] float32
    depth: torch.Tensor,  # [N] integers, from 1
) -> tuple[torch.Tensor, torch.Tensor]:
    """Weights of the drafter's logits and of the noise; exactly (1, 0) at temperature 0."""
    return torch.ones_like(temperature), 0.5 * temperature
