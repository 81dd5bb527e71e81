"""The addresses and strides through which one launch commits every layer."""

from collections.abc import Sequence

import torch

from vllm_ddtree.ops.recurrent.inputs import StateLayer


class StateTable:
    """Describes layers that are alike, and keeps them alive. Building it waits for the device."""

    def __init__(
        self,
        layers: Sequence[StateLayer],
        records: Sequence[torch.Tensor],
        block_tables: Sequence[torch.Tensor],  # persistent, in the order of a step's requests
        block_size: int,
    ) -> None:
        if len({_likeness(layer) for layer in layers}) != 1:
            raise ValueError("the layers of one table must have the same shapes, types and strides")
        self.members = list(zip(layers, records, block_tables, strict=True))
        self.block_size = block_size
        # A row: the addresses of `tensors`, of the record and of the block table, and its stride.
        rows = [
            [*map(_address, (*layer.tensors, record, blocks)), blocks.stride(0)]
            for layer, record, blocks in self.members
        ]
        self.rows = torch.tensor(rows, dtype=torch.int64, device=records[0].device)


def _address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _likeness(layer: StateLayer) -> tuple[object, ...]:
    dtypes = (None if tensor is None else tensor.dtype for tensor in layer.tensors)
    return layer.recurrence, *layer.strides, *dtypes
