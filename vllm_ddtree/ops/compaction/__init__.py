"""Moves the KV of each request's accepted path to consecutive slots, in all layers at once."""

import torch

from vllm_ddtree.ops.backend import Backend, implementation
from vllm_ddtree.ops.compaction.table import CacheTable

__all__ = ["CacheTable", "compact_kv"]


def compact_kv(
    table: CacheTable,
    slot_mappings: torch.Tensor,  # [num_groups, num_tokens] int64, rows may be strided
    query_start_loc: torch.Tensor,  # [num_reqs + 1] int32
    source_rows: torch.Tensor,  # [num_tokens] int32
    num_sampled: torch.Tensor,  # [num_reqs] int32, the bonus included
    *,
    backend: Backend,
) -> None:
    """For `1 <= d < num_sampled[r]`, copy row `source_rows[start + d]`'s entry to `start + d`'s.

    `start` is request `r`'s first row. Parents come first in a tree, so a path's source rows rise
    and none is before its destination. A move from or to slot -1 is skipped.
    """
    _check("slot_mappings", slot_mappings, torch.int64, 2, table.num_groups, table.device)
    _check("num_sampled", num_sampled, torch.int32, 1, 0, table.device)
    _check("source_rows", source_rows, torch.int32, 1, 0, table.device)
    num_reqs = num_sampled.shape[0]
    _check("query_start_loc", query_start_loc, torch.int32, 1, num_reqs + 1, table.device)
    if num_reqs:
        implementation(__name__, backend).compact_kv(
            table, slot_mappings, query_start_loc, source_rows, num_sampled
        )


def _check(
    name: str, tensor: torch.Tensor, dtype: torch.dtype, ndim: int, rows: int, device: torch.device
) -> None:
    shape = tensor.shape
    if tensor.dtype != dtype or len(shape) != ndim or shape[0] < rows:
        raise ValueError(
            f"{name} is {tensor.dtype} of shape {list(shape)}; expected {dtype} with "
            f"{ndim} dimension(s) and at least {rows} row(s)"
        )
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device} but the caches are on {device}")
    if shape[-1] > 1 and tensor.stride(-1) != 1:
        raise ValueError(f"{name} has stride {tensor.stride(-1)} in its last dimension; expected 1")
