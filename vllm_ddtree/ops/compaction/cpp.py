"""KV compaction on a CPU, by csrc/host/compaction.cpp."""

from ctypes import c_int64, c_void_p

import torch

from vllm_ddtree.ops import native
from vllm_ddtree.ops.compaction.table import CacheTable

_compact = native.load("compaction").compact_kv
_compact.argtypes = [c_void_p, c_int64, c_void_p, c_int64, c_void_p, c_void_p, c_void_p, c_int64]
_compact.restype = None


def compact_kv(
    table: CacheTable,
    slot_mappings: torch.Tensor,
    query_start_loc: torch.Tensor,
    source_rows: torch.Tensor,
    num_sampled: torch.Tensor,
) -> None:
    if not table.rows.is_cpu:
        raise ValueError(f"table is on {table.device}, but the cpp back end needs a CPU")
    _compact(
        table.rows.data_ptr(),
        len(table.layers),
        slot_mappings.data_ptr(),
        slot_mappings.stride(0),
        query_start_loc.data_ptr(),
        source_rows.data_ptr(),
        num_sampled.data_ptr(),
        num_sampled.shape[0],
    )
