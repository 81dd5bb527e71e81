"""The layout in plain torch, with one element for each row of the batch."""

import torch

from vllm_ddtree.tree.structs import DraftTree


def lay_out(
    tree: DraftTree,
    idx_mapping: torch.Tensor,
    query_start_loc: torch.Tensor,
    cu_num_logits: torch.Tensor,
    input_ids: torch.Tensor,
    positions: torch.Tensor,
    ancestors: torch.Tensor,
    parent_rows: torch.Tensor,
) -> None:
    num_reqs, device = idx_mapping.shape[0], input_ids.device
    row = torch.arange(input_ids.shape[0], device=device)
    request = torch.searchsorted(query_start_loc[1:num_reqs].long(), row, right=True)
    slot, root_row = idx_mapping[request], query_start_loc[request]
    node = row - root_row
    is_written = (slot >= 0) & (row < query_start_loc[request + 1]) & (node <= tree.budget)
    is_draft = is_written & (node > 0) & (cu_num_logits.diff()[request] > 1)

    column = (node - 1).clamp(0, tree.budget - 1)
    parent = torch.where(is_draft, tree.parents[slot, column], node - 1)
    parent_row = torch.where(is_written & (node > 0), root_row + parent, -1)

    bits = torch.arange(32 * ancestors.shape[1], device=device)
    sees = node[:, None] == bits
    above = torch.where(parent_row < 0, row, parent_row)
    for _ in range(tree.budget.bit_length()):  # each round doubles the reach
        sees, above = sees | sees[above], above[above]
    words = (sees.long() << bits % 32).unflatten(1, (-1, 32)).sum(2)

    for out, values, where in (
        (input_ids, tree.tokens[slot, column].clamp(min=0), is_draft),
        (positions, positions[above] + sees.sum(1) - 1, is_draft),
        (ancestors, words, is_written[:, None]),
        (parent_rows, parent_row, is_written),
    ):
        out = out[: row.shape[0]]
        out.copy_(torch.where(where, values, out))
