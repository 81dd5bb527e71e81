"""A beam of tokens at each depth, for a drafter that can afford children for only a few."""

import torch

from vllm_ddtree.tree.structs import Candidates


def advance_beam(
    children: Candidates,  # R * P rows, with at least P candidates each
    reach: torch.Tensor,  # [R, P] float32, the log-probability of each member's best path
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The next beam's tokens and reach, and for each member the row of `children` it came from.

    The first member is the first one's first choice, so the spine stays whole. The others are the
    likeliest of the remaining tokens, each by its best path.
    """
    num_reqs, width = reach.shape
    tokens = children.tokens[:, :width].reshape(num_reqs, -1)
    paths = children.scores[:, :width] + (reach.flatten() - children.log_total)[:, None]
    paths = paths.view(num_reqs, -1).nan_to_num_(nan=-torch.inf, neginf=-torch.inf)
    merit = paths.clone()
    merit[:, 0].fill_(torch.inf)
    is_beaten = (tokens[:, :, None] == tokens[:, None]) & (merit[:, :, None] < merit[:, None])
    chosen = merit.masked_fill_(is_beaten.any(2), -torch.inf).topk(width).indices
    first_rows = torch.arange(0, num_reqs * width, width, device=reach.device)[:, None]
    sources = (chosen // width + first_rows).flatten()
    return tokens.gather(1, chosen), paths.gather(1, chosen), sources
