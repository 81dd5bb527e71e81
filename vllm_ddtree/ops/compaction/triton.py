"""KV compaction in one Triton launch: a program for each request, layer and slice of an entry."""

import torch
import triton
import triton.language as tl

from vllm_ddtree.ops.compaction.table import CacheTable

_WORDS = {1: tl.int8, 2: tl.int16, 4: tl.int32, 8: tl.int64}
_BLOCK_WORDS = 128
_BLOCK_MOVES = 8  # Most paths are this short, and so take one round trip to memory.


def compact_kv(
    table: CacheTable,
    slot_mappings: torch.Tensor,
    query_start_loc: torch.Tensor,
    source_rows: torch.Tensor,
    num_sampled: torch.Tensor,
) -> None:
    num_slices = triton.cdiv(table.max_entry_size, table.word_size * _BLOCK_WORDS)
    _compact_kernel[num_sampled.shape[0], len(table.layers), num_slices](
        table.rows,
        slot_mappings,
        query_start_loc,
        source_rows,
        num_sampled,
        slot_mappings.stride(0),
        WORD=_WORDS[table.word_size],
        WORD_SIZE=table.word_size,
        BLOCK_WORDS=_BLOCK_WORDS,
        BLOCK_MOVES=_BLOCK_MOVES,
    )


@triton.jit(
    do_not_specialize=["group_stride"],
    do_not_specialize_on_alignment=[
        "slot_mappings",
        "query_start_loc",
        "source_rows",
        "num_sampled",
    ],
)
def _compact_kernel(
    table: tl.tensor,
    slot_mappings: tl.tensor,
    query_start_loc: tl.tensor,
    source_rows: tl.tensor,
    num_sampled: tl.tensor,
    group_stride: tl.int64,
    WORD: tl.constexpr,
    WORD_SIZE: tl.constexpr,
    BLOCK_WORDS: tl.constexpr,
    BLOCK_MOVES: tl.constexpr,
) -> None:
    req = tl.program_id(0)
    start = tl.load(query_start_loc + req)
    end = tl.minimum(start + tl.load(num_sampled + req), tl.load(query_start_loc + req + 1))

    layer = table + tl.program_id(1) * 8
    base = tl.load(layer).to(tl.pointer_type(WORD))
    block_stride = tl.load(layer + 1) // WORD_SIZE
    slot_stride = tl.load(layer + 2) // WORD_SIZE
    head_stride = tl.load(layer + 3) // WORD_SIZE
    content = (tl.load(layer + 4) // WORD_SIZE).to(tl.int32)
    num_heads = tl.load(layer + 5)
    block_size = tl.load(layer + 6).to(tl.int32)
    slots = slot_mappings + tl.load(layer + 7) * group_stride

    word = tl.program_id(2) * BLOCK_WORDS + tl.arange(0, BLOCK_WORDS)
    words = base + word // content * head_stride + word % content
    in_entry = word // content < num_heads

    for first in range(start + 1, end, BLOCK_MOVES):
        row = first + tl.arange(0, BLOCK_MOVES)
        source_row = tl.load(source_rows + row, row < end, other=0)
        # Slot numbers fit in 32 bits, where division is cheap. Offsets do not.
        source = tl.load(slots + source_row, row < end, other=-1).to(tl.int32)
        target = tl.load(slots + row, row < end, other=-1).to(tl.int32)
        moves = (source != target) & (source >= 0) & (target >= 0)
        mask = moves[:, None] & in_entry[None, :]
        source_at = source // block_size * block_stride + source % block_size * slot_stride
        target_at = target // block_size * block_stride + target % block_size * slot_stride
        entries = tl.load(words[None, :] + source_at[:, None], mask)
        # One move's source may be the target of another, in this round or a later one.
        tl.debug_barrier()
        tl.store(words[None, :] + target_at[:, None], entries, mask)
