"""What the recurrent kernels compute from the rows of a record."""

from typing import NamedTuple

import triton
import triton.language as tl


class Shape(NamedTuple):
    """A `Recurrence` and its layer's strides, as one constant of a kernel."""

    is_delta: bool
    num_channels: int
    num_gates: int
    num_betas: int
    num_taps: int
    group: int  # value heads a key head; 0 without heads
    key_size: int
    value_size: int
    decay_size: int
    beta_scale: float
    decay_floor: float
    query_at: int
    key_at: int
    value_at: int
    window_block: int
    window_row: int
    window_channel: int
    state_block: int
    num_normalised: int  # the heads of queries and keys, under the delta rule
    record_size: int
    padded_keys: int
    padded_values: int
    block_channels: int


@triton.jit
def input_at(
    rows: tl.tensor,
    stride: tl.tensor,
    window: tl.tensor,
    node: tl.tensor,
    channels: tl.tensor,
    mask: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    """`rows` starts at the root. Node -1 is the window's last row, -2 the one before, and so on."""
    kept = window + (S.num_taps - 1 + node) * S.window_row + channels * S.window_channel
    new = tl.load(rows + node * stride + channels, mask & (node >= 0), other=0.0)
    return new.to(tl.float32) + tl.load(kept, mask & (node < 0), other=0.0).to(tl.float32)


@triton.jit
def tap(
    taps: tl.tensor, back: tl.constexpr, channels: tl.tensor, mask: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    """The weights of the input `back` tokens ago."""
    at = taps + channels * S.num_taps + (S.num_taps - 1 - back)
    return tl.load(at, mask, other=0.0).to(tl.float32)


@triton.jit
def activate(
    total: tl.tensor, bias: tl.tensor, channels: tl.tensor, mask: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    if bias is not None:
        total += tl.load(bias + channels, mask, other=0.0).to(tl.float32)
    if S.group:
        total *= tl.sigmoid(total)
    return total


@triton.jit
def normalise(x: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """A query or a key, along the last axis."""
    if S.is_delta:
        x *= tl.rsqrt(tl.sum(x * x, -1, keep_dims=True) + 1e-6)
    return x


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    # Added to 1, a small number would lose its digits.
    tail = tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
    return tl.maximum(x, 0.0) + tail


@triton.jit
def _gate(
    rows: tl.tensor, gate_bias: tl.tensor, index: tl.tensor, mask: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    bias = tl.load(gate_bias + tl.minimum(index, S.num_gates - 1)).to(tl.float32)
    return tl.load(rows + S.num_channels + index, mask, other=0.0).to(tl.float32) + bias


@triton.jit
def log_decay(
    rows: tl.tensor,
    rate: tl.tensor,
    gate_bias: tl.tensor,
    head: tl.tensor,
    channels: tl.tensor,
    mask: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    """`rows` points into a record. `channels` is 0 where a head has one decay."""
    gate = _gate(rows, gate_bias, head * S.decay_size + channels, mask, S)
    given = tl.load(rate + head).to(tl.float32)
    if S.decay_floor != 0:
        decay = S.decay_floor * tl.sigmoid(tl.exp(given) * gate)
    elif S.is_delta:
        decay = -tl.exp(given) * _softplus(gate)
    else:
        decay = given * _softplus(gate)
    return decay


@triton.jit
def strength(
    rows: tl.tensor, gate_bias: tl.tensor, head: tl.tensor, mask: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    """Of a token's update to the state."""
    if S.is_delta:
        beta = tl.load(rows + S.num_channels + S.num_gates + head, mask, other=0.0)
        found = S.beta_scale * tl.sigmoid(beta.to(tl.float32))
    else:
        found = _softplus(_gate(rows, gate_bias, head, mask, S))
    return found
