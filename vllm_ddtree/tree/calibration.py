"""How far the proposer trusts the sampler's noise when it guesses the target's pick.

The target picks the largest `logit + temperature * noise`. If its logits are the drafter's, scaled
by s, plus a Gumbel error of that scale, then given the noise its pick is distributed as
`softmax(drafter's logit + temperature / s * noise)`. The error grows with depth, and with the
temperature, because hotter text is stranger. A better drafter has a smaller s, so for it these
weights are cautious: they lie between the best ones and ignoring the noise.
"""

import torch

# s = base + per_depth * depth + per_degree * temperature; fitted by benchmarks/calibrate.py.
ERROR_SCALE = (0.98, 0.40, 0.30)
# Hotter picks reward a wider tree, so scores are divided by 1 + this * temperature. On the training
# prompts, acceptance is level from 0.1 to 0.25.
_FLATTENING = 0.12


def noise_weights(
    temperature: torch.Tensor,  # [N] float32
    depth: torch.Tensor,  # [N] integers, from 1
) -> tuple[torch.Tensor, torch.Tensor]:
    """Weights of the drafter's logits and of the noise; exactly (1, 0) at temperature 0."""
    base, per_depth, per_degree = ERROR_SCALE
    error = (per_degree * temperature).add_(depth, alpha=per_depth).add_(base)
    logit_weights = (_FLATTENING * temperature).add_(1).reciprocal_()
    return logit_weights, (temperature * logit_weights).div_(error)
