"""Tile sizes and the number of splits for the Triton kernel, from a layer's shape and the chip.

The sizes come from the compiler's register and shared-memory figures, not from timings.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
import triton

_REGISTERS_PER_SM = 65536


class Chip(NamedTuple):
    arch: int
    shared_memory: int  # bytes that one program may use
    num_sms: int


class Tile(NamedTuple):
    rows: int
    keys: int
    num_warps: int
    # Triton divides stages between the block table's load and the cache's, so 5 is two tiles ahead.
    num_stages: int = 5
    per_sm: int = 1  # how many programs an SM holds


@cache
def describe_chip(device: torch.device) -> Chip:
    if triton.knobs.runtime.interpret:
        return Chip(arch=80, shared_memory=163 * 1024, num_sms=32)
    driver = triton.runtime.driver.active
    properties = driver.utils.get_device_properties(device.index)
    arch = driver.get_current_target().arch
    return Chip(arch, properties["max_shared_mem"], properties["multiprocessor_count"])


def preferred_tiles(chip: Chip, width: int, dtype: torch.dtype, fp8: bool) -> tuple[Tile, ...]:
    """A tile for few rows and, if one pays, a second for many. `width` is the padded head size."""
    warp_groups = 90 <= chip.arch < 120  # Their products need 64 rows, read from shared memory.
    # Exact float32 has no tensor cores. The interpreter is quicker with large tiles all the same.
    if dtype == torch.float32 and not triton.knobs.runtime.interpret:
        return (Tile(16, 16, 8, 1),)
    if width <= 128:
        keys = 64 if warp_groups else 32
        return Tile(64, keys, 4), Tile(128, keys, 8)
    if width <= 256:
        return (Tile(64, 32, 8),) if warp_groups else (Tile(32, 32, 4),)
    # With MLA the accumulator alone takes 2 KiB of registers a row.
    if fp8 or chip.shared_memory < 128 * 1024:
        narrow = Tile(16, 32, 4)
    else:
        narrow = Tile(32, 64 if warp_groups else 32, 8)
    return (narrow, Tile(64, 32, 8)) if chip.arch == 90 else (narrow,)


def fit_tile(chip: Chip, tile: Tile, load: Callable[[Tile], Any]) -> Tile:
    """Shrink `tile` until `load`, which compiles and loads the kernel, finds room on the chip."""
    try:
        kernel = load(tile)
    except triton.OutOfResources:
        if tile.keys > 16:
            return fit_tile(chip, tile._replace(keys=tile.keys // 2), load)
        if tile.rows > 16:
            return fit_tile(chip, tile._replace(rows=tile.rows // 2), load)
        if tile.num_stages > 1:
            return fit_tile(chip, tile._replace(num_stages=tile.num_stages - 2), load)
        raise
    if kernel is None:  # interpreted
        return tile
    # The system keeps 1 KiB of shared memory for each program.
    by_memory = (chip.shared_memory + 1024) // (kernel.metadata.shared + 1024)
    by_registers = _REGISTERS_PER_SM // (32 * tile.num_warps * max(kernel.n_regs, 1))
    return tile._replace(per_sm=max(1, min(by_memory, by_registers, 4)))


def count_splits(chip: Chip, tile: Tile, num_programs: int, max_splits: int) -> int:
    """Splits that fill the chip once, or twice if they are few, which evens out ragged lengths.

    So the partial results never take more than two tiles for each program that the chip holds.
    """
    capacity = chip.num_sms * tile.per_sm
    wanted = max(capacity // num_programs, min(2 * capacity // num_programs, 8))
    return max(1, min(wanted, max_splits))
