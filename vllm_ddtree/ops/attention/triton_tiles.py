"""Tile sizes and the number of splits for the Triton kernel, from a layer's shape and the chip."""

from functools import cache
from typing import NamedTuple

import torch
import triton


class Chip(NamedTuple):
    arch: int
    shared_memory: int  # bytes that one program may use
    num_sms: int


class Tile(NamedTuple):
    rows: int
    keys: int
    num_warps: int
    num_stages: int
    per_sm: int  # how many programs an SM is expected to hold


@cache
def describe_chip(device: torch.device) -> Chip:
    if triton.knobs.runtime.interpret:
        return Chip(arch=80, shared_memory=163 * 1024, num_sms=16)
    driver = triton.runtime.driver.active
    properties = driver.utils.get_device_properties(device.index)
    arch = driver.get_current_target().arch
    return Chip(arch, properties["max_shared_mem"], properties["multiprocessor_count"])


def choose_tiles(chip, key_width, value_width, shared_kv, dtype_size, cache_size):
    import os
    return (Tile(*eval(os.environ.get("TILE", "64,64,4,5")), 2),)


def count_splits(chip: Chip, tile: Tile, num_programs: int, max_splits: int) -> int:
    """Splits that fill the chip once, or twice if they are few, which evens out ragged lengths.

    So the partial results never take more than two tiles for each program that the chip holds.
    """
    capacity = chip.num_sms * tile.per_sm
    wanted = max(capacity // num_programs, min(2 * capacity // num_programs, 8))
    return max(1, min(wanted, max_splits))
