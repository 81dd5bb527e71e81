"""The mixture in one Triton launch: a program for each node on the path.

Each finds its own list by following the path from the root, so that none waits for another.
"""

import triton
import triton.language as tl

from vllm_ddtree.ops.jit import jit_kernel, power_of_two, require_dense
from vllm_ddtree.tree.structs import Edges, Lookup, Mark

_FROM_CONTEXT = tl.constexpr(Mark.FROM_CONTEXT.value)


def mix_in_lookup(edges: Edges, lookup: Lookup, out: Edges) -> None:
    inputs = (*edges.tensors, lookup.tokens, lookup.weights)
    require_dense(*inputs)
    _mixture_kernel[tuple(lookup.tokens.shape)](
        *inputs,
        *out.tensors,
        edges.size,
        out.size,
        edges.root,
        edges.fan_out,
        edges.depth,
        BLOCK=power_of_two(edges.fan_out + 1, 32),
        num_warps=1 if edges.fan_out < 128 else 4,
    )


@triton.jit
def _find(
    tokens: tl.tensor,
    start: tl.tensor,
    size: tl.tensor,
    wanted: tl.tensor,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A list's tokens, the place of `wanted` or else of the end mark, and that of the end mark."""
    place = tl.arange(0, BLOCK)
    token = tl.load(tokens + start + place, (start >= 0) & (start + place < size), other=-1)
    end = tl.min(tl.where(token < 0, place, BLOCK))
    return token, tl.min(tl.where((token == wanted) | (token < 0), place, BLOCK)), end


@jit_kernel()
def _mixture_kernel(
    tokens: tl.tensor,
    scores: tl.tensor,
    links: tl.tensor,
    marks: tl.tensor,
    paths: tl.tensor,
    weights: tl.tensor,
    out_tokens: tl.tensor,
    out_scores: tl.tensor,
    out_links: tl.tensor,
    out_marks: tl.tensor,
    size: tl.tensor,
    out_size: tl.tensor,
    root: tl.tensor,
    fan_out: tl.tensor,
    old_depth: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    req, depth, length = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    old, new, place = req * size, req * out_size, tl.arange(0, BLOCK)

    first = depth * BLOCK  # the programs share out the copy of the old entries
    while first < size:
        entry = first + place
        is_old = entry < size
        tl.store(out_tokens + new + entry, tl.load(tokens + old + entry, is_old), is_old)
        tl.store(out_scores + new + entry, tl.load(scores + old + entry, is_old), is_old)
        tl.store(out_links + new + entry, tl.load(links + old + entry, is_old), is_old)
        tl.store(out_marks + new + entry, tl.load(marks + old + entry, is_old), is_old)
        first += length * BLOCK

    paths += req * length
    start, above = tl.where(depth < old_depth, root, -1), 0
    while (above < depth) & (start >= 0):
        _, same, _ = _find(tokens + old, start, size, tl.load(paths + above), BLOCK)
        start = tl.load(links + old + start + same)
        above += 1

    copied = tl.load(paths + depth).to(tl.int32)
    token, same, end = _find(tokens + old, start, size, copied, BLOCK)
    is_listed = (start >= 0) & (place <= end)
    score = tl.load(scores + old + start + place, is_listed, other=-float("inf"))
    link = tl.load(links + old + start + place, is_listed, other=-1)
    mark = tl.load(marks + old + start + place, is_listed & (place < end), other=0).to(tl.int32)
    new += size + 2 * depth + fan_out * tl.minimum(depth, old_depth)
    to, is_kept = place, place <= end

    if copied >= 0:
        is_same = place == same
        weight = tl.load(weights + req * length + depth)
        q = tl.exp(tl.max(tl.where(is_same, score, -float("inf"))))
        copied_score = tl.minimum(tl.log(weight + (1 - weight) * q), 0.0)
        next_list = size + 2 * (depth + 1) + fan_out * tl.minimum(depth + 1, old_depth)
        copied_link = tl.where(depth + 1 < length, next_list, tl.max(tl.where(is_same, link, -1)))
        score += tl.log(1 - weight)
        # The others close up over the path's token, and part where it now goes.
        is_kept &= ~is_same | (same == end)
        copied_place = tl.sum((is_kept & (score > copied_score)).to(tl.int32))
        to -= (place > same).to(tl.int32)
        to += (to >= copied_place).to(tl.int32)
        tl.store(out_tokens + new + copied_place, copied)
        tl.store(out_scores + new + copied_place, copied_score)
        tl.store(out_links + new + copied_place, copied_link)
        tl.store(out_marks + new + copied_place, tl.max(tl.where(is_same, mark, 0)) | _FROM_CONTEXT)

    tl.store(out_tokens + new + to, token, is_kept)
    tl.store(out_scores + new + to, score, is_kept)
    tl.store(out_links + new + to, link, is_kept)
    tl.store(out_marks + new + to, mark, is_kept)
