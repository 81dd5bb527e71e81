"""The kernel that replays accepted paths into the states and windows of all layers."""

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


@jit_kernel()
def commit_kernel(
    table: tl.tensor,
    taps: tl.tensor,
    bias: tl.tensor,
    rate: tl.tensor,
    gate_bias: tl.tensor,
    windows: tl.tensor,
    states: tl.tensor,
    record: tl.tensor,
    query_start_loc: tl.tensor,
    seq_lens: tl.tensor,
    block_size: tl.int32,
    source_rows: tl.tensor,
    num_sampled: tl.tensor,
    S: tl.constexpr,
    STATE_ALIGNMENT: tl.constexpr,
    BLOCK_VALUES: tl.constexpr,
) -> None:
    """A program for each request, layer and key head. No other reads that head's channels of the
    window, so it may overwrite them when it has finished the head's states.

    The tensors from `taps` to `record` give only the types of the table's addresses.
    """
    req, unit = tl.program_id(0), tl.program_id(2)
    start = tl.load(query_start_loc + req)
    num_rows = tl.load(query_start_loc + req + 1) - start
    length = tl.minimum(tl.load(num_sampled + req), num_rows)
    if length <= 0:
        return
    seq_len = tl.load(seq_lens + req)
    num_before = seq_len - num_rows
    path = source_rows + start

    layer = table + tl.program_id(1) * 10  # a row of StateTable.rows
    taps = tl.load(layer).to(taps.dtype)
    if bias is not None:
        bias = tl.load(layer + 1).to(bias.dtype)
    windows = tl.load(layer + 5).to(windows.dtype)
    record = tl.load(layer + 7).to(record.dtype)
    blocks = tl.load(layer + 8).to(tl.pointer_type(tl.int32)) + req * tl.load(layer + 9)
    source = tl.load(blocks + (seq_len - 1) // block_size).to(tl.int64)
    window = windows + source * S.window_block

    if S.group:
        rate = tl.load(layer + 2).to(rate.dtype)
        gate_bias = tl.load(layer + 3).to(gate_bias.dtype)
        states = tl.multiple_of(tl.load(layer + 6).to(states.dtype), STATE_ALIGNMENT)
        channels = tl.arange(0, S.padded_keys)
        is_key = channels < S.key_size
        keys = S.key_at + unit * S.key_size + channels
        num_slices: tl.constexpr = (S.value_size + BLOCK_VALUES - 1) // BLOCK_VALUES
        for index in range(S.group * num_slices):
            head = unit * S.group + index // num_slices
            values = index % num_slices * BLOCK_VALUES + tl.arange(0, BLOCK_VALUES)
            is_value = values < S.value_size
            columns = head * S.value_size + values
            tile = states + columns[:, None] * S.key_size + channels[None, :]
            mask = is_value[:, None] & is_key[None, :]
            state = tl.load(tile + source * S.state_block, mask, other=0.0).to(tl.float32)
            for depth in range(length):
                key = _convolve(record, window, path, depth, taps, bias, keys, is_key, S)
                key = normalise(key, S)[None, :]
                at = S.value_at + columns
                value = _convolve(record, window, path, depth, taps, bias, at, is_value, S)
                row = record + tl.load(path + depth) * S.record_size
                own = channels if S.decay_size > 1 else channels * 0
                state *= tl.exp(log_decay(row, rate, gate_bias, head, own, is_key, S))[None, :]
                if S.is_delta:
                    value -= tl.sum(state * key, 1)
                state += (strength(row, gate_bias, head, True, S) * value)[:, None] * key
                target = _target(blocks, num_before, depth, length, block_size)
                if target != 0:
                    tl.store(tile + target * S.state_block, state, mask)

    for depth in range(length):
        target = _target(blocks, num_before, depth, length, block_size)
        if target != 0:
            to = windows + target * S.window_block
            if S.group:
                first, size = unit * S.key_size, S.key_size
                _shift(record, window, to, path, depth, S.query_at + first, size, S)
                _shift(record, window, to, path, depth, S.key_at + first, size, S)
                size = S.group * S.value_size
                _shift(record, window, to, path, depth, S.value_at + unit * size, size, S)
            else:
                first = unit * S.block_channels
                size = tl.minimum(S.block_channels, S.num_channels - first)
                _shift(record, window, to, path, depth, first, size, S)


@triton.jit
def _target(
    blocks: tl.tensor, num_before: tl.tensor, depth: tl.tensor, length: tl.tensor, size: tl.tensor
) -> tl.tensor:
    """The block that keeps the memory after this token of the path, or 0. Blocks come in rising
    order, so the one that is being read can only be the last."""
    position = num_before + depth
    is_kept = (depth + 1 == length) | ((position + 1) % size == 0)
    return tl.load(blocks + position // size, is_kept, other=0).to(tl.int64)


@triton.jit
def _on_path(
    record: tl.tensor,
    window: tl.tensor,
    path: tl.tensor,
    depth: tl.tensor,
    channels: tl.tensor,
    mask: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    """The input at this depth, which is negative in the window."""
    row = tl.load(path + depth, depth >= 0, other=0) + tl.minimum(depth, 0)
    return input_at(record, S.record_size, window, row, channels, mask, S)


@triton.jit
def _convolve(
    record: tl.tensor,
    window: tl.tensor,
    path: tl.tensor,
    depth: tl.tensor,
    taps: tl.tensor,
    bias: tl.tensor,
    channels: tl.tensor,
    mask: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    total = tl.zeros(channels.shape, tl.float32)
    for back in tl.static_range(S.num_taps):
        found = _on_path(record, window, path, depth - back, channels, mask, S)
        total += found * tap(taps, back, channels, mask, S)
    return activate(total, bias, channels, mask, S)


@triton.jit
def _shift(
    record: tl.tensor,
    window: tl.tensor,
    to: tl.tensor,
    path: tl.tensor,
    depth: tl.tensor,
    first: tl.tensor,
    size: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Write these channels of the window after `depth`. In place, rows only move to the front."""
    for offset in range(0, size, S.block_channels):
        index = offset + tl.arange(0, S.block_channels)
        for row in range(S.num_taps - 1):
            taken = depth + 2 - S.num_taps + row
            found = _on_path(record, window, path, taken, first + index, index < size, S)
            tl.debug_barrier()
            at = to + row * S.window_row + (first + index) * S.window_channel
            tl.store(at, found, index < size)
