"""The addresses and strides through which one launch reaches every layer's cache."""

import math
from collections.abc import Sequence

import torch


class CacheTable:
    """Describes the layers' caches and keeps them alive. Build it once, before graph capture.

    A cache is `[num_blocks, block_size, num_heads, content]`, of any dtype, with a dense last
    dimension. `groups[i]` is the row of `slot_mappings` that addresses `caches[i]`.
    """

    def __init__(self, caches: Sequence[torch.Tensor], groups: Sequence[int]) -> None:
        if not caches or len(caches) != len(groups) or min(groups) < 0:
            raise ValueError(
                f"got {len(caches)} caches and groups {list(groups)}; expected at least one "
                "cache, and a group of 0 or more for each"
            )
        self.device = caches[0].device
        self.num_groups = max(groups) + 1
        # Layers that share a cache count once: a second pass would move entries already replaced.
        layers = {
            _describe(cache, group, f"caches[{index}]", self.device): (cache, group)
            for index, (cache, group) in enumerate(zip(caches, groups, strict=True))
        }
        self.layers = list(layers.values())
        # Copies go by the widest word, up to 8 bytes, that every address, stride and size allows.
        self.word_size = math.gcd(8, *(size for row in layers for size in row[:5]))
        self.max_entry_size = max(row[4] * row[5] for row in layers)
        self.rows = torch.tensor(list(layers), dtype=torch.int64, device=self.device)


def _describe(cache: torch.Tensor, group: int, name: str, device: torch.device) -> tuple[int, ...]:
    """A row of the table, as `Layer` in csrc/host/compaction.cpp lays it out."""
    if cache.ndim != 4 or (cache.shape[3] > 1 and cache.stride(3) != 1):
        raise ValueError(
            f"{name} has shape {list(cache.shape)} and strides {cache.stride()}; expected "
            "[num_blocks, block_size, num_heads, content] with a dense last dimension"
        )
    if cache.device != device:
        raise ValueError(f"{name} is on {cache.device} but caches[0] is on {device}")
    _, block_size, num_heads, content = cache.shape
    in_bytes = (size * cache.element_size() for size in (*cache.stride()[:3], content))
    return (cache.data_ptr(), *in_bytes, num_heads, block_size, group)
