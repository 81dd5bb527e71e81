"""What the recurrent ops take. R counts requests and T their rows."""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import torch


class Rule(IntEnum):
    """What follows the causal convolution. `reference.py` has the definitions."""

    NONE = 0  # a short convolution
    SSM = 1  # Mamba2. The channels are values, keys and queries
    DELTA = 2  # Gated DeltaNet and KDA. The channels are queries, keys and values


@dataclass(frozen=True, slots=True)
class Recurrence:
    rule: Rule
    num_channels: int
    num_taps: int
    num_key_heads: int = 0
    num_value_heads: int = 0
    key_size: int = 0
    value_size: int = 0
    decay_size: int = 1  # decays in a head: one, or in KDA one a key channel
    beta_scale: float = 1.0
    decay_floor: float = 0.0  # if below 0, the log decay is this times a sigmoid

    @property
    def output_size(self) -> int:
        return self.num_value_heads * self.value_size or self.num_channels

    @property
    def first_channels(self) -> tuple[int, int, int]:
        """Of the queries, the keys and the values."""
        keys = self.num_key_heads * self.key_size
        if self.rule == Rule.SSM:
            return self.output_size + keys, self.output_size, 0
        return 0, keys, 2 * keys

    @property
    def input_sizes(self) -> tuple[int, int, int]:
        """The columns of each of `Inputs`, which a record holds side by side."""
        heads = self.num_value_heads
        return self.num_channels, heads * self.decay_size, heads * (self.rule == Rule.DELTA)

    @property
    def record_size(self) -> int:
        return sum(self.input_sizes)

    def split(self, record: torch.Tensor) -> "Inputs":
        x, *gates = record.split(self.input_sizes, dim=1)
        return Inputs(x, *(part if part.shape[1] else None for part in gates))


class Inputs(NamedTuple):
    """Each is [T or more, its `input_sizes`], with dense rows. None if it has no columns."""

    x: torch.Tensor
    gate: torch.Tensor | None = None
    beta: torch.Tensor | None = None

    def take(self, rows: int | slice) -> "Inputs":
        gate, beta = (None if part is None else part[rows] for part in self[1:])
        return Inputs(self.x[rows], gate, beta)


@dataclass(slots=True)
class StateLayer:
    """A layer's own parameters and caches, of any float types. Block 0 is never written."""

    recurrence: Recurrence
    taps: torch.Tensor  # [num_channels, num_taps] dense, the oldest first
    bias: torch.Tensor | None  # [num_channels]
    # [num_blocks, num_taps - 1 or more, num_channels] with any strides: the last inputs
    windows: torch.Tensor
    # [num_blocks, num_value_heads, value_size, key_size], dense within a block
    states: torch.Tensor | None = None
    rate: torch.Tensor | None = None  # [num_value_heads]: A in Mamba2, and otherwise log(-A)
    gate_bias: torch.Tensor | None = None  # [num_value_heads * decay_size]
    skip: torch.Tensor | None = None  # [num_value_heads]: D in Mamba2

    @property
    def tensors(self) -> tuple[torch.Tensor | None, ...]:
        """In the order in which the kernels take them."""
        return self.taps, self.bias, self.rate, self.gate_bias, self.skip, self.windows, self.states

    @property
    def strides(self) -> tuple[int, int, int, int]:
        """The windows' three, and that of the states' blocks."""
        block, row, channel = self.windows.stride()
        return block, row, channel, 0 if self.states is None else self.states.stride(0)


@dataclass(slots=True)
class StateBatch:
    """vLLM has put each request's state in the block of its last row. Padding has no rows."""

    block_table: torch.Tensor  # [R, num_columns] int32
    query_start_loc: torch.Tensor  # [R + 1] int32
    seq_lens: torch.Tensor  # [R] int32, this step's rows included
    block_size: int  # tokens a column
    max_query_len: int
