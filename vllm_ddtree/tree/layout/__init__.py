"""Places each request's tree in the target's batch."""

import torch

from vllm_ddtree.ops.backend import Backend, implementation
from vllm_ddtree.tree.structs import DraftTree


def lay_out(
    tree: DraftTree,
    idx_mapping: torch.Tensor,  # [R] int32 or int64
    query_start_loc: torch.Tensor,  # [R + 1] int32
    cu_num_logits: torch.Tensor,  # [R + 1] int32
    input_ids: torch.Tensor,  # [T] int32
    positions: torch.Tensor,  # [T] int64
    ancestors: torch.Tensor,  # [T, ceil((B + 1) / 32)] int32: bit j is node j, the row's own too
    parent_rows: torch.Tensor,  # [T] int32: the parent's row in the batch, -1 at a root
    *,
    backend: Backend,
) -> None:
    """Fill the last four tensors in place.

    A request with n > 1 logits has n query rows: its root, whose token and position are already
    there, and its first n - 1 nodes. A missing node gets token 0 and hangs under the root.

    Any other request is a chain of any length. Its first B + 1 rows get causal `ancestors` and
    `parent_rows`, and nothing else of it is written.
    """
    num_words = tree.budget // 32 + 1
    if ancestors.shape[1] != num_words:
        raise ValueError(
            f"ancestors has {ancestors.shape[1]} words a row, "
            f"but a budget of {tree.budget} needs {num_words}"
        )
    if idx_mapping.shape[0]:
        implementation(__name__, backend).lay_out(
            tree,
            idx_mapping,
            query_start_loc,
            cu_num_logits,
            input_ids,
            positions,
            ancestors,
            parent_rows,
        )
