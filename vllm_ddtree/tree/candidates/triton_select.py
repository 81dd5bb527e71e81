"""Exact top-k inside one Triton program: bisect for the k-th best, with no sort of the input.

A score travels as its level, an int32 that sorts like it. A key is the level above the token's
complement, so larger is better and no two keys of a row are equal.
"""

import triton
import triton.language as tl

MAX_TOKEN = tl.constexpr(2**31 - 1)
_UNUSABLE = tl.constexpr(-0x7F800000)  # the level of -inf
UNUSABLE_KEY = tl.constexpr(-0x7F800000 << 32)
_SORT_TILE = tl.constexpr(16)


@triton.jit
def level_of(scores: tl.tensor) -> tl.tensor:
    bits = scores.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def pack(levels: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    return (levels.to(tl.int64) << 32) | (tokens ^ MAX_TOKEN).to(tl.int64)


@triton.jit
def unpack(keys: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return (keys >> 32).to(tl.int32), keys.to(tl.int32) ^ MAX_TOKEN


@triton.jit
def store_best(
    out: tl.tensor, values: tl.tensor, levels: tl.tensor, tokens: tl.tensor, k: tl.tensor
) -> tl.tensor:
    """Store the `values` of the k best usable entries, in no order, and return their number."""
    # Scores read from bfloat16 have no low bits to search.
    shift = tl.where(tl.max(levels & 0xFFFF) == 0, 16, 0)
    cut, count = _bisect(levels >> shift, (tl.cast(_UNUSABLE, tl.int32) >> shift) + 1, k)
    cut <<= shift
    is_best = levels >= cut
    if count > k:  # a tie at the cut
        is_tied = levels == cut
        largest = tl.max(tl.where(is_tied, tokens, 0))
        merits = tl.where(is_tied, largest - tokens, -1)
        least, _ = _bisect(merits, 0, k - tl.sum((levels > cut).to(tl.int32)))
        is_best = (levels > cut) | (merits >= least)
    places = tl.cumsum(is_best.to(tl.int32), 0) - 1
    tl.store(out + places, values, is_best & (places < k))
    tl.debug_barrier()  # other threads read these back
    return tl.minimum(count, k)


@triton.jit
def _bisect(values: tl.tensor, lowest: tl.tensor, k: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A cut of at least `lowest`, and how many values reach it: k, but for ties or a shortage."""
    low, high = tl.cast(lowest, tl.int32), tl.max(values)
    count = tl.sum((values >= low).to(tl.int32))
    while (count > k) & (low < high):
        middle = (low | high) - ((low ^ high) >> 1)  # the mean, rounded up, without overflow
        reached = tl.sum((values >= middle).to(tl.int32))
        low = tl.where(reached >= k, middle, low)
        high = tl.where(reached >= k, high, middle - 1)
        count = tl.where(reached >= k, reached, count)
    return low, count


@triton.jit
def store_sorted(
    out_scores: tl.tensor,
    out_tokens: tl.tensor,
    keys_ptr: tl.tensor,
    count: tl.tensor,
    k: tl.tensor,
    BLOCK_K: tl.constexpr,
) -> None:
    """Write `count` keys best first, then (-inf, -1) up to k. A key's place is how many beat it."""
    index = tl.arange(0, BLOCK_K)
    is_used = index < count
    keys = tl.load(keys_ptr + index, is_used, other=0)
    losses = tl.zeros([BLOCK_K, _SORT_TILE], tl.int32)
    first = 0
    while first < count:
        rival = first + tl.arange(0, _SORT_TILE)
        rivals = tl.load(keys_ptr + rival, rival < count, other=-(2**63))
        losses += (rivals[None, :] > keys[:, None]).to(tl.int32)
        first += _SORT_TILE
    places = tl.where(is_used, tl.sum(losses, 1), index)
    levels, tokens = unpack(keys)
    magnitudes = tl.abs(levels).to(tl.float32, bitcast=True)
    scores = tl.where(levels < 0, -magnitudes, magnitudes)
    tl.store(out_scores + places, tl.where(is_used, scores, -float("inf")), index < k)
    tl.store(out_tokens + places, tl.where(is_used, tokens, -1), index < k)
