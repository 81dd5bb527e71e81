"""The walk in plain torch: all requests step down together."""

import torch
import torch.nn.functional as F

from vllm_ddtree.tree.structs import Accepted, DraftTree, Origin


def walk(
    tree: DraftTree,
    picks: torch.Tensor,  # by node, or with `limits` by request and depth
    limits: torch.Tensor | None,  # [R], the most tokens to emit
    idx_mapping: torch.Tensor,
    query_start_loc: torch.Tensor,
    cu_num_logits: torch.Tensor,
    num_tokens: int,
) -> Accepted:
    device, budget = idx_mapping.device, tree.budget
    num_logits = cu_num_logits.diff()
    tokens, parents = tree.tokens[idx_mapping], tree.parents[idx_mapping]
    exists = (tokens >= 0) & (torch.arange(1, budget + 1, device=device) < num_logits[:, None])
    by_node = limits is None
    limits = num_logits if limits is None else limits.clamp(max=picks.shape[1])
    picks = F.pad(picks, (0, budget + 1))  # finished walks read on, harmlessly

    is_walking = (idx_mapping >= 0) & (num_logits > 0) & (limits > 0)
    node = torch.zeros_like(idx_mapping, dtype=torch.int64)
    steps = []
    for depth in range(budget + 1):
        pick = picks[cu_num_logits[:-1] + node] if by_node else picks[:, depth]
        steps.append((is_walking, node, pick))
        found, column = (exists & (parents == node[:, None]) & (tokens == pick[:, None])).max(1)
        is_walking = is_walking & found & (depth + 1 < limits)
        node = column + 1
    on_path, nodes, emitted = (torch.stack(field, 1) for field in zip(*steps, strict=True))

    root_rows = query_start_loc[:-1, None]
    rows = root_rows + torch.arange(budget + 1, device=device)
    source_rows = torch.arange(num_tokens + 1, device=device)  # the last entry takes the rest
    source_rows[rows.masked_fill(~on_path, num_tokens)] = root_rows + nodes
    origins = tree.origins[idx_mapping].gather(1, nodes[:, 1:] - 1)
    counts = [(on_path[:, 1:] & (origins == origin)).sum(1) for origin in Origin]
    return Accepted(
        emitted.masked_fill(~on_path, -1),
        on_path.sum(1).int(),
        source_rows[:-1].int(),
        torch.stack(counts, 1).int(),
    )
