"""The recurrent ops in plain torch: one token after another along a path."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F

from vllm_ddtree.ops.recurrent.inputs import Inputs, Rule, StateBatch, StateLayer
from vllm_ddtree.ops.recurrent.table import StateTable


class _Memory(NamedTuple):
    window: torch.Tensor  # [num_taps - 1, num_channels]
    state: torch.Tensor | None  # [num_value_heads, value_size, key_size]


def _step(layer: StateLayer, before: _Memory, token: Inputs) -> tuple[torch.Tensor, _Memory]:
    """One token's output, and what the layer remembers after it."""
    shape = layer.recurrence
    seen = torch.cat([before.window, token.x[None].double()])
    mixed = (seen * layer.taps.T).sum(0) + (0 if layer.bias is None else layer.bias)
    if shape.rule == Rule.NONE:
        return mixed, _Memory(seen[1:], None)

    heads, (query_at, key_at, value_at) = shape.num_value_heads, shape.first_channels
    mixed = F.silu(mixed)
    query, key = (
        mixed[first : first + shape.num_key_heads * shape.key_size]
        .view(-1, 1, shape.key_size)
        .repeat_interleave(heads // shape.num_key_heads, 0)
        for first in (query_at, key_at)
    )
    value = mixed[value_at : value_at + shape.output_size].view(heads, -1, 1)
    gate, beta, rate, skip = _by_head(heads, token.gate, token.beta, layer.rate, layer.skip)
    gate, state = gate + _by_head(heads, layer.gate_bias)[0], before.state

    if shape.rule == Rule.SSM:
        state = state * (rate * F.softplus(gate)).exp() + F.softplus(gate) * value * key
        out = (state * query).sum(2, keepdim=True) + skip * value
    else:
        query, key = (x * (x.square().sum(2, keepdim=True) + 1e-6).rsqrt() for x in (query, key))
        if shape.decay_floor:
            state = state * (shape.decay_floor * (rate.exp() * gate).sigmoid()).exp()
        else:
            state = state * (-rate.exp() * F.softplus(gate)).exp()
        error = value - (state * key).sum(2, keepdim=True)
        state = state + shape.beta_scale * beta.sigmoid() * error * key
        out = (state * query).sum(2) / shape.key_size**0.5
    return out.flatten(), _Memory(seen[1:], state)


def _by_head(heads: int, *tensors: torch.Tensor | None) -> list[torch.Tensor]:
    return [None if x is None else x.double().view(heads, 1, -1) for x in tensors]


def _load(layer: StateLayer, block: int, first_row: int = 0, state_block: int = 0) -> _Memory:
    window = layer.windows[block, first_row : first_row + layer.recurrence.num_taps - 1]
    state = None if layer.states is None else layer.states[state_block or block].double().clone()
    return _Memory(window.double().clone(), state)


def _store(layer: StateLayer, block: int, window: torch.Tensor | None, state: torch.Tensor) -> None:
    if block and window is not None:
        layer.windows[block, : len(window)] = window
    if block and layer.states is not None and state is not None:
        layer.states[block] = state


def _requests(batch: StateBatch) -> Iterator[tuple[int, range, int, list[int]]]:
    """Each one's index, its rows, the tokens before them, and its blocks from its state's on."""
    spans = pairwise(batch.query_start_loc.tolist())
    for index, (length, span) in enumerate(zip(batch.seq_lens.tolist(), spans, strict=True)):
        if rows := range(*span):
            blocks = batch.block_table[index, (length - 1) // batch.block_size :]
            yield index, rows, length - len(rows), blocks.tolist()


def verify(
    layer: StateLayer,
    inputs: Inputs,
    out: torch.Tensor,
    record: torch.Tensor,
    batch: StateBatch,
    parent_rows: torch.Tensor,
    ancestors: torch.Tensor,
) -> None:
    for _, rows, _, blocks in _requests(batch):
        after: dict[int, _Memory] = {}
        for row in rows:
            token = inputs.take(row)
            before = (
                after[max(int(parent_rows[row]), rows[0])] if after else _load(layer, blocks[0])
            )
            out[row], after[row] = _step(layer, before, token)
            record[row] = torch.cat([part for part in token if part is not None])


def commit(
    table: StateTable,
    query_start_loc: torch.Tensor,
    seq_lens: torch.Tensor,
    source_rows: torch.Tensor,
    num_sampled: torch.Tensor,
) -> None:
    for layer, record, block_table in table.members:
        recorded = layer.recurrence.split(record)
        batch = StateBatch(block_table, query_start_loc, seq_lens, table.block_size, 0)
        for index, rows, num_before, blocks in _requests(batch):
            memory = _load(layer, blocks[0])
            path = source_rows[rows[0] : rows[0] + num_sampled[index]].tolist()
            for position, row in enumerate(path, start=num_before):
                _, memory = _step(layer, memory, recorded.take(row))
                if row == path[-1] or (position + 1) % table.block_size == 0:
                    _store(layer, int(block_table[index, position // table.block_size]), *memory)


def advance(
    layer: StateLayer,
    inputs: Inputs,
    out: torch.Tensor,
    batch: StateBatch,
    num_accepted: torch.Tensor | None,
    num_drafts: torch.Tensor | None,
) -> None:
    for index, rows, num_before, blocks in _requests(batch):
        offset = 0 if num_accepted is None else int(num_accepted[index]) - 1
        has_drafts = num_drafts is not None and num_drafts[index] > 0
        memory = _load(layer, blocks[0], offset, blocks[offset])
        if num_before == 0:
            memory = _Memory(*(None if x is None else torch.zeros_like(x) for x in memory))
        seen = torch.cat([memory.window[1:], inputs.x[rows.start : rows.stop].double()])
        for number, row in enumerate(rows):
            out[row], memory = _step(layer, memory, inputs.take(row))
            if has_drafts:
                _store(layer, blocks[number], None if number else seen, memory.state)
        if not has_drafts:
            _store(layer, blocks[0], *memory)
