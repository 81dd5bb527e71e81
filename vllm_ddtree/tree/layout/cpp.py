"""The layout on a CPU, by csrc/host/tree.cpp."""

import torch

from vllm_ddtree.tree.native import address, bind
from vllm_ddtree.tree.structs import DraftTree

_lay_out = bind("tree", "lay_out", 11)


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
    idx_mapping = idx_mapping.int()
    _lay_out(
        address(tree.tokens, torch.int64),
        address(tree.parents, torch.int32),
        tree.budget,
        address(idx_mapping, torch.int32),
        idx_mapping.shape[0],
        address(query_start_loc, torch.int32),
        address(cu_num_logits, torch.int32),
        address(input_ids, torch.int32),
        address(positions, torch.int64),
        address(ancestors, torch.int32),
        address(parent_rows, torch.int32),
    )
