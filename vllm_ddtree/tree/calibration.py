"""How far the proposer trusts the sampler's noise when it guesses the target's pick.

The target picks the largest `logit + temperature * noise`. If its logits are the drafter's, scaled
by s, plus a Gumbel error of that scale, then given the noise its pick is distributed as
`softmax(drafter's logit + temperature / s * noise)`. Measured, s grows with depth and shrinks with
temperature. A better drafter has a smaller s, so for it these weights are cautious: they lie
between the best ones and ignoring the noise.
"""

import torch

# s = (base + per_depth * depth) / (1 + temperature); fitted by benchmarks/calibrate.py.
ERROR_SCALE = (2.56, 0.80)
# Hotter requests count as this. They tend to come with top-k, top-p or min-p, which cut off the
# unlikely tokens that still more noise would bring to the front.
HOTTEST = 1.2
# Hotter picks reward a wider tree, so scores are divided by 1 + this * temperature^2. On the
# training prompts, acceptance is level from 0.1 to 0.25.
_FLATTENING = 0.12


def noise_weights(
    temperature: torch.Tensor,  # [N] float32
    depth: torch.Tensor | int,  # [N] integers, from 1
) -> tuple[torch.Tensor, torch.Tensor]:
    """Weights of the drafter's logits and of the noise; exactly (1, 0) at temperature 0."""
    base, per_depth = ERROR_SCALE
    heat = temperature.clamp(max=HOTTEST)
    squared = heat * heat
    logit_weights = (_FLATTENING * squared).add_(1).reciprocal_()
    noise = squared.add_(heat).div_(per_depth * depth + base)
    return logit_weights, noise.mul_(logit_weights)
