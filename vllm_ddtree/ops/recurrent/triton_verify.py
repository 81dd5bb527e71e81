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
    flat = tl.program_id(2) * S.block_channels + tl.arange(0, S.block_channels)
    recorded = record + row * S.record_size + flat
    _copy(x + row * x_stride + flat, recorded, flat < S.num_channels)
    if gate is not None:
        _copy(gate + row * gate_stride + flat, recorded + S.num_channels, flat < S.num_gates)
    if beta is not None:
        recorded += S.num_channels + S.num_gates
        _copy(beta + row * beta_stride + flat, recorded, flat < S.num_betas)

    # Each head that is to be normalised has a line of the tile to itself.
    num_lines: tl.constexpr = S.block_channels // S.padded_keys
    lines = tl.program_id(2) * num_lines + tl.arange(0, num_lines)[:, None]
    within = tl.arange(0, S.padded_keys)[None, :]
    is_head = lines < S.num_normalised
    padding = tl.minimum(lines, S.num_normalised) * (S.padded_keys - S.key_size)
    channels = lines * S.padded_keys - padding + within
    mask = tl.where(is_head, within < S.key_size, channels < S.num_channels)

    total = tl.zeros(channels.shape, tl.float32)
    for back in tl.static_range(S.num_taps):
        found = input_at(x + start * x_stride, x_stride, window, node, channels, mask, S)
        total += found * tap(taps, back, channels, mask, S)
        # A dummy run's parents are stale, and may lie before its request.
        parent = tl.load(parent_rows + start + node, node > 0, other=0) - start
        node = tl.where(node > 0, tl.maximum(parent, 0), node - 1)
    total = activate(total, bias, channels, mask, S)
    total = tl.where(is_head, normalise(total, S), total)
    tl.store(mixed + row * mixed_stride + channels, total, mask)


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
    BLOCK_KEYS: tl.constexpr,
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
    lanes = tl.arange(0, BLOCK_ROWS)
    state = states + block.to(tl.int64) * S.state_block + columns[None, :] * S.key_size
    mixed += start * S.num_channels
    record += start * S.record_size
    keys = mixed + S.key_at + head // S.group * S.key_size
    updates = mixed + S.value_at + columns[None, :]
    gates = record, rate, gate_bias, head

    for first in range(0, num_nodes, BLOCK_ROWS):
        nodes = first + lanes
        is_node = nodes < num_nodes
        words = ancestors + (start + nodes) * num_words
        # What each query, and each key, finds in the stored state and the earlier blocks.
        output = tl.zeros([BLOCK_ROWS, BLOCK_VALUES], tl.float32)
        known = tl.zeros([BLOCK_ROWS, BLOCK_VALUES], tl.float32)
        # Their products with this block's keys.
        reads = tl.zeros([BLOCK_ROWS, BLOCK_ROWS], tl.float32)
        recalls = tl.zeros([BLOCK_ROWS, BLOCK_ROWS], tl.float32)
        # Whole heads would not fit in the registers.
        for offset in range(0, S.key_size, BLOCK_KEYS):
            channels = offset + tl.arange(0, BLOCK_KEYS)
            query = _heads(keys + (S.query_at - S.key_at), nodes, num_nodes, channels, S)
            key = _heads(keys, nodes, num_nodes, channels, S)
            for back in range(0, first + 1, BLOCK_ROWS):
                older = first - back
                sees = _sees(words, older, nodes, num_nodes)
                read, recall, decay = _meet(
                    query, key, sees, older, num_nodes, keys, channels, gates, S
                )
                query *= decay
                key *= decay
                if back == 0:
                    reads += read
                    recalls += recall
                else:
                    earlier = updates + (older + lanes[:, None]) * S.num_channels
                    done = tl.load(earlier, is_value[None, :], other=0.0)
                    output += _dot(read, done)
                    if S.is_delta:
                        known += _dot(recall, done)
            in_state = (channels[:, None] < S.key_size) & is_value[None, :]
            stored = tl.load(state + channels[:, None], in_state, other=0.0).to(tl.float32)
            output += _dot(query, stored)
            if S.is_delta:
                known += _dot(key, stored)

        own, mask = updates + nodes[:, None] * S.num_channels, is_node[:, None] & is_value[None, :]
        value = tl.load(own, mask, other=0.0)
        step = strength(record + nodes * S.record_size, gate_bias, head, is_node, S)[:, None]
        update = step * (value - known)
        if S.is_delta:
            recalls = tl.where(lanes[:, None] > lanes[None, :], step * recalls, 0.0)
            levels = tl.sum(_sees(words, first, nodes, num_nodes).to(tl.int32), 1)
            # Forward substitution: each round makes one more level of the block final.
            alone = update
            for _ in range(tl.max(levels) - 1):
                update = alone - _dot(recalls, update)
            output = (output + _dot(reads, update)) * S.key_size**-0.5
        else:
            output += _dot(reads, update) + tl.load(skip + head).to(tl.float32) * value
        tl.store(out + (start + nodes[:, None]) * out_stride + columns[None, :], output, mask)
        tl.debug_barrier()
        tl.store(own, update, mask)
        tl.debug_barrier()


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    # Close to float32's precision. Plain TF32 would cost a delta rule 2e-3.
    return tl.dot(a, b, input_precision="tf32x3")


@triton.jit
def _heads(
    first: tl.tensor, nodes: tl.tensor, num_nodes: tl.tensor, channels: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    mask = (nodes[:, None] < num_nodes) & (channels[None, :] < S.key_size)
    return tl.load(first + nodes[:, None] * S.num_channels + channels[None, :], mask, other=0.0)


@triton.jit
def _sees(words: tl.tensor, first: tl.tensor, nodes: tl.tensor, num_nodes: tl.tensor) -> tl.tensor:
    """Whether each of the block of nodes from `first` is each of `nodes`, or its ancestor."""
    others = first + tl.arange(0, nodes.shape[0])[None, :]
    word = tl.load(words + first // 32, nodes < num_nodes, other=0)
    return ((word[:, None] >> (others % 32)) & 1 != 0) & (others <= nodes[:, None])


@triton.jit
def _meet(
    query: tl.tensor,
    key: tl.tensor,
    sees: tl.tensor,
    first: tl.tensor,
    num_nodes: tl.tensor,
    keys: tl.tensor,
    channels: tl.tensor,
    gates: tl.tuple,
    S: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Carry queries and keys up through one block of their ancestors. Returns their products with
    that block's keys, and the decay over all of it. No factor is above 1, so nothing overflows."""
    record, rate, gate_bias, head = gates
    lanes = tl.arange(0, sees.shape[1])
    if S.decay_size == 1:
        others = first + lanes
        other = tl.trans(_heads(keys, others, num_nodes, channels, S))
        rows = record + others * S.record_size
        logs = log_decay(rows, rate, gate_bias, head, 0, others < num_nodes, S)
        is_later = lanes[:, None] > lanes[None, :]
        between = _dot(sees.to(tl.float32), tl.where(is_later, logs[:, None], 0.0))
        recall = tl.where(sees, tl.exp(between), 0.0)
        read = recall * _dot(query, other)
        if S.is_delta:
            recall *= _dot(key, other)
        decay = tl.exp(tl.sum(tl.where(sees, logs[None, :], 0.0), 1))[:, None]
    else:
        mask = channels < S.key_size
        read = tl.zeros(sees.shape, tl.float32)
        recall = tl.zeros(sees.shape, tl.float32)
        decay = tl.full(query.shape, 1.0, tl.float32)
        count = tl.minimum(num_nodes - first, sees.shape[1])
        for back in range(count):
            node = first + count - 1 - back
            is_column = sees & (first + lanes[None, :] == node)
            one = tl.load(keys + node * S.num_channels + channels, mask, other=0.0)[None, :] * decay
            read = tl.where(is_column, tl.sum(query * one, 1)[:, None], read)
            recall = tl.where(is_column, tl.sum(key * one, 1)[:, None], recall)
            log = log_decay(record + node * S.record_size, rate, gate_bias, head, channels, mask, S)
            is_below = tl.max(is_column.to(tl.int32), 1) > 0
            decay *= tl.where(is_below[:, None], tl.exp(log)[None, :], 1.0)
    return read, recall, decay
