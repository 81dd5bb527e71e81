"""The kernels that score a tree from a stored state.

A node's state is the stored one, decayed, plus one outer product for each ancestor. So a node's
query and key meet each ancestor's key, decayed along the path between them, and last the stored
state. The updates then follow from a triangular system.
"""

import triton
import triton.language as tl

from vllm_ddtree.ops.jit import jit_kernel
from vllm_ddtree.ops.recurrent.triton_rows import (
    activate,
    input_at,
    log_decay,
    normalise,
    strength,
    tap,
)


@jit_kernel(aligned=("record", "windows"))
def convolve_kernel(
    x: tl.tensor,
    gate: tl.tensor,
    beta: tl.tensor,
    x_stride: tl.int64,
    gate_stride: tl.int64,
    beta_stride: tl.int64,
    mixed: tl.tensor,
    mixed_stride: tl.int64,
    record: tl.tensor,
    taps: tl.tensor,
    bias: tl.tensor,
    windows: tl.tensor,
    block_table: tl.tensor,
    table_stride: tl.int64,
    query_start_loc: tl.tensor,
    seq_lens: tl.tensor,
    block_size: tl.int32,
    parent_rows: tl.tensor,
    S: tl.constexpr,
) -> None:
    """A program for each request, node and block of channels. It also writes the record."""
    req, node = tl.program_id(0), tl.program_id(1)
    start = tl.load(query_start_loc + req)
    row = start + node
    if row >= tl.load(query_start_loc + req + 1):
        return
    block = tl.load(block_table + req * table_stride + (tl.load(seq_lens + req) - 1) // block_size)
    window = windows + block.to(tl.int64) * S.window_block
    channels = tl.program_id(2) * S.block_channels + tl.arange(0, S.block_channels)
    mask = channels < S.num_channels

    recorded = record + row * S.record_size + channels
    _copy(x + row * x_stride + channels, recorded, mask)
    if gate is not None:
        _copy(
            gate + row * gate_stride + channels, recorded + S.num_channels, channels < S.num_gates
        )
    if beta is not None:
        recorded += S.num_channels + S.num_gates
        _copy(beta + row * beta_stride + channels, recorded, channels < S.num_betas)

    total = tl.zeros([S.block_channels], tl.float32)
    for back in tl.static_range(S.num_taps):
        found = input_at(x + start * x_stride, x_stride, window, node, channels, mask, S)
        total += found * tap(taps, back, channels, mask, S)
        # A dummy run's parents are stale, and may lie before its request.
        parent = tl.load(parent_rows + start + node, node > 0, other=0) - start
        node = tl.where(node > 0, tl.maximum(parent, 0), node - 1)
    tl.store(mixed + row * mixed_stride + channels, activate(total, bias, channels, mask, S), mask)


@triton.jit
def _copy(source: tl.tensor, target: tl.tensor, mask: tl.tensor) -> None:
    tl.store(target, tl.load(source, mask), mask)


@jit_kernel(aligned=("mixed", "record", "states"))
def score_kernel(
    mixed: tl.tensor,
    record: tl.tensor,
    out: tl.tensor,
    out_stride: tl.int64,
    rate: tl.tensor,
    gate_bias: tl.tensor,
    skip: tl.tensor,
    states: tl.tensor,
    block_table: tl.tensor,
    table_stride: tl.int64,
    query_start_loc: tl.tensor,
    seq_lens: tl.tensor,
    block_size: tl.int32,
    ancestors: tl.tensor,
    num_words: tl.int32,
    S: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_VALUES: tl.constexpr,
) -> None:
    """A program for each request, value head and slice of its values. It takes the nodes a block at
    a time, and leaves their updates in `mixed`, in place of their values."""
    req, head = tl.program_id(0), tl.program_id(1)
    start = tl.load(query_start_loc + req)
    num_nodes = tl.load(query_start_loc + req + 1) - start
    if num_nodes <= 0:
        return
    block = tl.load(block_table + req * table_stride + (tl.load(seq_lens + req) - 1) // block_size)
    values = tl.program_id(2) * BLOCK_VALUES + tl.arange(0, BLOCK_VALUES)
    is_value = values < S.value_size
    columns = head * S.value_size + values
    channels, lanes = tl.arange(0, S.padded_keys), tl.arange(0, BLOCK_ROWS)
    state = states + block.to(tl.int64) * S.state_block + columns[None, :] * S.key_size
    mixed += start * S.num_channels
    record += start * S.record_size
    keys = mixed + S.key_at + head // S.group * S.key_size
    updates = mixed + S.value_at + columns[None, :]

    for first in range(0, num_nodes, BLOCK_ROWS):
        nodes = first + lanes
        is_node = nodes < num_nodes
        query = _head(keys + (S.query_at - S.key_at), nodes, is_node, S)
        key = _head(keys, nodes, is_node, S)
        if S.is_delta:
            query *= S.key_size**-0.5
        words = ancestors + (start + nodes) * num_words
        sees = _sees(words, first, nodes, num_nodes, BLOCK_ROWS)
        carried = tl.zeros([BLOCK_ROWS], tl.float32)
        reads, recalls, query, key, carried = _meet(
            query, key, carried, sees, first, num_nodes, keys, record, rate, gate_bias, head, S
        )
        # What the older blocks and the stored state give each query, and each key.
        output = tl.zeros([BLOCK_ROWS, BLOCK_VALUES], tl.float32)
        known = tl.zeros([BLOCK_ROWS, BLOCK_VALUES], tl.float32)
        for back in range(BLOCK_ROWS, first + 1, BLOCK_ROWS):
            older = first - back
            seen = _sees(words, older, nodes, num_nodes, BLOCK_ROWS)
            old_reads, old_recalls, query, key, carried = _meet(
                query, key, carried, seen, older, num_nodes, keys, record, rate, gate_bias, head, S
            )
            update = tl.load(updates + (older + lanes[:, None]) * S.num_channels, is_value[None, :])
            update = tl.where(is_value[None, :], update, 0.0)
            output += _dot(old_reads, update)
            if S.is_delta:
                known += _dot(old_recalls, update)
        in_state = (channels[:, None] < S.key_size) & is_value[None, :]
        stored = tl.load(state + channels[:, None], in_state, other=0.0).to(tl.float32)
        output += _dot(query, stored) * tl.exp(carried)[:, None]

        own, mask = updates + nodes[:, None] * S.num_channels, is_node[:, None] & is_value[None, :]
        value = tl.load(own, mask, other=0.0)
        step = strength(record + nodes * S.record_size, gate_bias, head, is_node, S)[:, None]
        if S.is_delta:
            alone = step * (value - known - _dot(key, stored) * tl.exp(carried)[:, None])
            recalls = tl.where(lanes[:, None] > lanes[None, :], step * recalls, 0.0)
            # Forward substitution, a level at a time: each round makes one more level final.
            update = alone
            for _ in range(tl.max(tl.sum(sees.to(tl.int32), 1)) - 1):
                update = alone - _dot(recalls, update)
        else:
            update = step * value
            output += tl.load(skip + head).to(tl.float32) * value
        output += _dot(reads, update)
        tl.store(out + (start + nodes[:, None]) * out_stride + columns[None, :], output, mask)
        tl.debug_barrier()
        tl.store(own, update, mask)
        tl.debug_barrier()


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    # Close to float32's precision. Plain TF32 would cost a delta rule 2e-3.
    return tl.dot(a, b, input_precision="tf32x3")


@triton.jit
def _head(first: tl.tensor, nodes: tl.tensor, is_node: tl.tensor, S: tl.constexpr) -> tl.tensor:
    channels = tl.arange(0, S.padded_keys)[None, :]
    mask = is_node[:, None] & (channels < S.key_size)
    return normalise(
        tl.load(first + nodes[:, None] * S.num_channels + channels, mask, other=0.0), S
    )


@triton.jit
def _sees(
    words: tl.tensor,
    first: tl.tensor,
    nodes: tl.tensor,
    num_nodes: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
) -> tl.tensor:
    """Whether each of the block of nodes from `first` is each of `nodes`, or its ancestor."""
    others = first + tl.arange(0, BLOCK_ROWS)[None, :]
    word = tl.load(words + first // 32, nodes < num_nodes, other=0)
    return ((word[:, None] >> (others % 32)) & 1 != 0) & (others <= nodes[:, None])


@triton.jit
def _meet(
    query: tl.tensor,
    key: tl.tensor,
    carried: tl.tensor,
    sees: tl.tensor,
    first: tl.tensor,
    num_nodes: tl.tensor,
    keys: tl.tensor,
    record: tl.tensor,
    rate: tl.tensor,
    gate_bias: tl.tensor,
    head: tl.tensor,
    S: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Carry queries and keys up through one block of their ancestors. Returns their products with
    that block's keys, and what is carried on.

    One decay a head is carried as its logarithm. One a channel goes into the queries and keys.
    Either way only decays of at most 1 are formed, so nothing overflows.
    """
    lanes = tl.arange(0, sees.shape[1])
    if S.decay_size == 1:
        others = first + lanes
        other = tl.trans(_head(keys, others, others < num_nodes, S))
        rows = record + others * S.record_size
        logs = log_decay(rows, rate, gate_bias, head, 0, others < num_nodes, S)
        logs = tl.where(sees, logs[None, :], 0.0)
        later = _dot(logs, (lanes[:, None] > lanes[None, :]).to(tl.float32))
        decays = tl.where(sees, tl.exp(carried[:, None] + later), 0.0)
        reads = _dot(query, other) * decays
        recalls = decays
        if S.is_delta:
            recalls *= _dot(key, other)
        carried += tl.sum(logs, 1)
    else:
        channels = tl.arange(0, S.padded_keys)
        mask = channels < S.key_size
        reads = tl.zeros(sees.shape, tl.float32)
        recalls = tl.zeros(sees.shape, tl.float32)
        count = tl.minimum(num_nodes - first, sees.shape[1])
        for back in range(count):
            node = first + count - 1 - back
            is_column = sees & (first + lanes[None, :] == node)
            one = normalise(tl.load(keys + node * S.num_channels + channels, mask, other=0.0), S)
            reads = tl.where(is_column, tl.sum(query * one[None, :], 1)[:, None], reads)
            recalls = tl.where(is_column, tl.sum(key * one[None, :], 1)[:, None], recalls)
            log = log_decay(record + node * S.record_size, rate, gate_bias, head, channels, mask, S)
            is_below = tl.max(is_column.to(tl.int32), 1) > 0
            decay = tl.where(is_below[:, None], tl.exp(log)[None, :], 1.0)
            query *= decay
            key *= decay
    return reads, recalls, query, key, carried
