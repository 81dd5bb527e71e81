"""Random weights under which drafts land anyway.

One channel of the residual stream is constant, and the head reads it as a bias that leaves only a
few likely tokens. Which of them comes next depends on the whole context in the target, and on the
tapped states in the drafter.
"""

import math
from collections.abc import Iterable

import torch

Shapes = Iterable[tuple[str, tuple[int, ...]]]
Tensors = dict[str, torch.Tensor]

# Token: bias. Both halves of the vocabulary have some, so both of two shards offer candidates.
LIKELY_TOKENS = {ord("e"): 0.0, 300: -0.4, ord("t"): -0.8, 260: -1.2, ord(" "): -1.6}


def random_tensors(shapes: Shapes, seed: int) -> Tensors:
    generator = torch.Generator().manual_seed(seed)
    tensors = {}
    for name, shape in shapes:
        # Whole numbers are drawn alike on every CPU, unlike normal ones. The variance is 1.
        noise = torch.randint(-127, 128, shape, generator=generator) / 73.6
        if name.endswith("bias"):
            tensor = 0.1 * noise
        elif len(shape) == 1:
            tensor = 1 + 0.1 * noise
        else:
            tensor = noise / math.sqrt(math.prod(shape[1:]))
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            tensor[0] = 0  # nothing writes to the constant channel
            tensor *= 1.5 if "o_proj" in name else 0.4
        elif name.endswith("embed_tokens.weight"):
            tensor = noise
            tensor[:, 0] = 2
        elif name.endswith("lm_head.weight"):
            tensor[:, 0] = -12
            for token, bias in LIKELY_TOKENS.items():
                tensor[token, 0] = bias
        tensors[name] = tensor if "e_score" in name else tensor.bfloat16()
    return tensors
