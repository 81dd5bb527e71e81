"""Top-k with a fixed order on ties, which `torch.topk` on the scores alone does not give."""

import torch
import torch.nn.functional as F

_INT32_MAX = 2**31 - 1


def best_of(
    scores: torch.Tensor, tokens: torch.Tensor, k: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """The `k` best (score, token) of each row, padded with (-inf, -1). No score may be NaN."""
    # Flipping a negative float's magnitude makes its bits sort like its value.
    bits = (scores + 0.0).view(torch.int32)  # adding 0 turns -0 into +0
    ordered = torch.where(bits < 0, bits ^ _INT32_MAX, bits)
    keys = (ordered.long() << 32) + (_INT32_MAX - tokens)
    columns = keys.topk(min(k, keys.shape[1])).indices
    missing = (0, k - columns.shape[1])
    scores = F.pad(scores.gather(1, columns), missing, value=-torch.inf)
    tokens = F.pad(tokens.gather(1, columns), missing)
    return scores, tokens.masked_fill(scores == -torch.inf, -1)
