"""The recurrent ops on a CPU, by csrc/host/recurrent.cpp."""

from dataclasses import astuple
from functools import cache

import torch

from vllm_ddtree.ops.native import kernel, pack
from vllm_ddtree.ops.recurrent.inputs import Inputs, Recurrence, StateBatch, StateLayer
from vllm_ddtree.ops.recurrent.table import StateTable


def verify(
    layer: StateLayer,
    inputs: Inputs,
    out: torch.Tensor,
    record: torch.Tensor,
    batch: StateBatch,
    parent_rows: torch.Tensor,
    ancestors: torch.Tensor,
) -> None:
    fields = _pack_step(layer, inputs, out, batch) + _pack_rows(record) + pack(parent_rows)
    kernel("recurrent", "verify")(fields)


def commit(
    table: StateTable,
    query_start_loc: torch.Tensor,
    seq_lens: torch.Tensor,
    source_rows: torch.Tensor,
    num_sampled: torch.Tensor,
) -> None:
    layer, record, _ = table.members[0]
    kernel("recurrent", "commit")(
        _pack_layer(layer)
        + _pack_rows(record)
        + _pack_rows(table.rows)
        + pack(len(table.members), len(seq_lens), query_start_loc, seq_lens, table.block_size)
        + pack(source_rows, num_sampled)
    )


def advance(
    layer: StateLayer,
    inputs: Inputs,
    out: torch.Tensor,
    batch: StateBatch,
    num_accepted: torch.Tensor | None,
    num_drafts: torch.Tensor | None,
) -> None:
    fields = _pack_step(layer, inputs, out, batch) + pack(num_accepted, num_drafts)
    kernel("recurrent", "advance")(fields)


def _pack_step(layer: StateLayer, inputs: Inputs, out: torch.Tensor, batch: StateBatch) -> bytes:
    lengths = pack(len(batch.seq_lens), batch.query_start_loc, batch.seq_lens, batch.block_size)
    return _pack_layer(layer) + _pack_rows(*inputs, out, batch.block_table) + lengths


def _pack_layer(layer: StateLayer) -> bytes:
    return _pack_recurrence(layer.recurrence) + pack(*layer.tensors, *layer.strides)


@cache
def _pack_recurrence(shape: Recurrence) -> bytes:
    *sizes, beta_scale, decay_floor = astuple(shape)
    return pack(*sizes, float(beta_scale), float(decay_floor), *shape.first_channels)


def _pack_rows(*tensors: torch.Tensor | None) -> bytes:
    return b"".join(pack(x, 0 if x is None else x.stride(0)) for x in tensors)
