"""The marginals' edges in plain torch."""

import torch
import torch.nn.functional as F

from vllm_ddtree.tree.structs import Candidates, Edges, Mark


def marginal_edges(candidates: Candidates, out: Edges) -> None:
    scores = (candidates.scores - candidates.log_total[:, None]).clamp(max=0)
    is_usable = (candidates.tokens >= 0) & (scores > -torch.inf)
    tokens = F.pad(candidates.tokens.where(is_usable, -1), (0, 1), value=-1)
    scores = F.pad(scores.where(is_usable, -torch.inf), (0, 1), value=-torch.inf)
    entry, length = torch.arange(out.size, device=scores.device), out.fan_out + 1
    next_list = (entry // length + 1) * length
    out.tokens.copy_(tokens.view_as(out.tokens))
    out.scores.copy_(scores.view_as(out.scores))
    out.links.copy_(next_list.where(next_list < out.size, -1))
    out.marks.copy_((entry % length == 0) * Mark.FIRST_CHOICE.value)
