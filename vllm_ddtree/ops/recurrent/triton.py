"""The recurrent ops in Triton: two launches a layer to verify, and one for all layers to commit."""

import math
from functools import cache

import torch
import triton

from vllm_ddtree.ops.jit import power_of_two
from vllm_ddtree.ops.recurrent.inputs import Inputs, Recurrence, Rule, StateBatch, StateLayer
from vllm_ddtree.ops.recurrent.table import StateTable
from vllm_ddtree.ops.recurrent.triton_commit import commit_kernel
from vllm_ddtree.ops.recurrent.triton_rows import Shape
from vllm_ddtree.ops.recurrent.triton_verify import convolve_kernel, score_kernel

_BLOCK_CHANNELS = 512
_BLOCK_ROWS = 16


def verify(
    layer: StateLayer,
    inputs: Inputs,
    out: torch.Tensor,
    record: torch.Tensor,
    batch: StateBatch,
    parent_rows: torch.Tensor,
    ancestors: torch.Tensor,
) -> None:
    sizes, num_reqs = layer.recurrence, len(batch.seq_lens)
    shape = _shape(sizes, layer.strides)
    requests = batch.block_table, batch.block_table.stride(0), batch.query_start_loc, batch.seq_lens
    mixed = out
    if sizes.rule != Rule.NONE:
        mixed = out.new_empty(len(out), sizes.num_channels, dtype=torch.float32)
    padding = shape.num_normalised * (shape.padded_keys - sizes.key_size)
    num_blocks = triton.cdiv(max(sizes.input_sizes) + padding, _BLOCK_CHANNELS)
    convolve_kernel[num_reqs, batch.max_query_len, num_blocks](
        *inputs,
        *(0 if part is None else part.stride(0) for part in inputs),
        mixed,
        mixed.stride(0),
        record,
        layer.taps,
        layer.bias,
        layer.windows,
        *requests,
        batch.block_size,
        parent_rows,
        S=shape,
    )
    if sizes.rule != Rule.NONE:
        block_values = min(shape.padded_values, 64)
        score_kernel[num_reqs, sizes.num_value_heads, triton.cdiv(sizes.value_size, block_values)](
            mixed,
            record,
            out,
            out.stride(0),
            layer.rate,
            layer.gate_bias,
            layer.skip,
            layer.states,
            *requests,
            batch.block_size,
            ancestors,
            ancestors.stride(0),
            S=shape,
            BLOCK_ROWS=_BLOCK_ROWS,
            BLOCK_KEYS=min(shape.padded_keys, 32),
            BLOCK_VALUES=block_values,
            num_stages=1,
            maxnreg=255,  # or the assembler may spill to fit more programs
        )


def commit(
    table: StateTable,
    query_start_loc: torch.Tensor,
    seq_lens: torch.Tensor,
    source_rows: torch.Tensor,
    num_sampled: torch.Tensor,
) -> None:
    layer, record, _ = table.members[0]
    sizes = layer.recurrence
    shape = _shape(sizes, layer.strides)
    num_units = sizes.num_key_heads or triton.cdiv(sizes.num_channels, _BLOCK_CHANNELS)
    states = [member.states for member, *_ in table.members if member.states is not None]
    commit_kernel[len(seq_lens), len(table.members), num_units](
        table.rows,
        *(layer.taps, layer.bias, layer.rate, layer.gate_bias, layer.windows, layer.states, record),
        query_start_loc,
        seq_lens,
        table.block_size,
        source_rows,
        num_sampled,
        S=shape,
        STATE_ALIGNMENT=math.gcd(16, *(state.data_ptr() for state in states)),
        BLOCK_VALUES=min(shape.padded_values, 32),
        num_stages=1,
    )


@cache
def _shape(sizes: Recurrence, strides: tuple[int, int, int, int]) -> Shape:
    return Shape(
        sizes.rule == Rule.DELTA,
        *sizes.input_sizes,
        sizes.num_taps,
        sizes.num_value_heads // max(sizes.num_key_heads, 1),
        sizes.key_size,
        sizes.value_size,
        sizes.decay_size,
        sizes.beta_scale,
        sizes.decay_floor,
        *sizes.first_channels,
        *strides,
        num_normalised=2 * sizes.num_key_heads * (sizes.rule == Rule.DELTA),
        record_size=sizes.record_size,
        padded_keys=power_of_two(sizes.key_size, 16),
        padded_values=power_of_two(sizes.value_size, 16),
        block_channels=_BLOCK_CHANNELS,
    )
