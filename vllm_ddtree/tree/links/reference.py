"""Linked lists in plain torch."""

import torch
import torch.nn.functional as F

from vllm_ddtree.tree.structs import Candidates, Edges


def link_lists(
    candidates: Candidates, parents: torch.Tensor | None, depth: int, out: Edges
) -> None:
    scores = (candidates.scores - candidates.log_total[:, None]).clamp(max=0)
    is_usable = (candidates.tokens >= 0) & (scores > -torch.inf)
    tokens = F.pad(candidates.tokens.where(is_usable, -1), (0, 1), value=-1)
    scores = F.pad(scores.where(is_usable, -torch.inf), (0, 1), value=-torch.inf)
    entry, length = torch.arange(out.size, device=scores.device), candidates.scores.shape[1] + 1
    per_depth = out.size // depth
    links = (entry // per_depth + 1) * per_depth
    is_linked = links < out.size
    if parents is not None:
        by_depth = tokens.view(-1, depth, per_depth, 1)
        is_same = ((by_depth == parents[:, :, None]) & (by_depth >= 0)).flatten(1, 2)
        links = links + is_same.byte().argmax(2) * length
        is_linked = is_linked & is_same.any(2)
    out.tokens.copy_(tokens.view_as(out.tokens))
    out.scores.copy_(scores.view_as(out.scores))
    out.links.copy_(links.where(is_linked, -1))
