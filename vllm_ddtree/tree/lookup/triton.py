"""The lookup path in two Triton kernels: many programs search a context, then one follows it.

A source travels as the key `score << 32 | position`, so the largest key is the best and latest.
"""

import torch
import triton
import triton.language as tl

from vllm_ddtree.tree.lookup import constants
from vllm_ddtree.tree.structs import Candidates, Lookup

_SPAN = tl.constexpr(1024)  # positions that one program searches; keys that are merged at a time
_SOURCES = tl.constexpr(constants.NUM_SOURCES)
_WINDOW = tl.constexpr(constants.WINDOW)
_LOOKAHEAD = tl.constexpr(constants.LOOKAHEAD)
_CANDIDATES = tl.constexpr(constants.NUM_CANDIDATES)
_FREE_VOTES = tl.constexpr(constants.FREE_VOTES)
_FLOOR = tl.constexpr(constants.FLOOR)
_MIN_REACH = tl.constexpr(constants.MIN_REACH)
_MAX_WEIGHT = tl.constexpr(constants.MAX_WEIGHT)


def find_lookup(
    all_token_ids: torch.Tensor,
    lengths: torch.Tensor,
    idx_mapping: torch.Tensor,
    temperature: torch.Tensor,
    candidates: Candidates,
    out: Lookup,
) -> None:
    (num_reqs, max_len), (num_rows, k) = out.tokens.shape, candidates.scores.shape
    num_spans = triton.cdiv(all_token_ids.shape[1], _SPAN.value)
    keys = out.tokens.new_empty(num_reqs, num_spans * constants.NUM_SOURCES)
    shared = (
        all_token_ids,
        all_token_ids.stride(0),
        lengths,
        idx_mapping,
        candidates.tokens,
        num_rows // num_reqs,
        k,
        keys,
        keys.stride(0),
    )
    _search_kernel[(num_reqs, num_spans)](*shared)
    _follow_kernel[(num_reqs,)](
        *shared,
        temperature,
        candidates.scores,
        candidates.log_total,
        out.tokens,
        out.weights,
        max_len,
        COEFFICIENTS=tuple(constants.COEFFICIENTS),
        num_warps=1,
    )


@triton.jit
def _advance(run: tl.tensor, likeness: tl.tensor, matches: tl.tensor) -> tl.tuple:
    run = tl.where(matches, tl.minimum(run + 1, _WINDOW), 0)
    return run, likeness - (likeness >> 2) + tl.where(matches, 64, 0)


@triton.jit
def _history(text: tl.tensor, root: tl.tensor, positions: tl.tensor, valid: tl.tensor) -> tl.tuple:
    """The run and likeness of sources, which lie before the root."""
    run = positions * 0
    likeness = positions * 0
    for i in tl.static_range(_WINDOW):
        back = _WINDOW - 1 - i
        wanted = tl.load(text + root - back, mask=root >= back, other=-1)
        found = tl.load(text + positions - back, mask=valid & (positions >= back), other=-1)
        run, likeness = _advance(run, likeness, (found == wanted) & (wanted >= 0))
    return run, likeness


_SIZES = ["text_stride", "num_depths", "k", "keys_stride"]


@triton.jit(do_not_specialize=_SIZES)
def _search_kernel(
    all_token_ids: tl.tensor,
    text_stride: tl.int64,
    lengths: tl.tensor,
    idx_mapping: tl.tensor,
    drafted: tl.tensor,
    num_depths: int,
    k: int,
    keys: tl.tensor,
    keys_stride: tl.int64,
) -> None:
    """The best sources of one span. Spans past the root write nothing, and are never read."""
    request, span = tl.program_id(0).to(tl.int64), tl.program_id(1)
    slot = tl.load(idx_mapping + request).to(tl.int64)
    root = tl.load(lengths + slot, mask=slot >= 0, other=0) - 1
    if span * _SPAN >= root:
        return
    text = all_token_ids + slot * text_stride
    offsets = tl.arange(0, _SPAN)
    positions = span * _SPAN + offsets
    run, likeness = _history(text, root, positions, positions < root)

    scores = 32 * tl.minimum(run, 8) + likeness
    for i in tl.static_range(_LOOKAHEAD):
        choice = tl.load(drafted + (request * num_depths + i) * k, mask=i < num_depths, other=-1)
        found = tl.load(text + positions + i + 1, mask=positions + i < root, other=-1)
        scores += tl.where((found == choice) & (choice >= 0), 48 >> i, 0)

    ranks = tl.where(positions < root, scores, 0) * _SPAN + offsets  # keys in 32 bits
    for i in tl.static_range(_SOURCES):
        best = tl.max(ranks, 0)
        ranks = tl.where(ranks == best, 0, ranks)
        key = (best // _SPAN).to(tl.int64) << 32 | (span * _SPAN + best % _SPAN)
        tl.store(keys + request * keys_stride + span * _SOURCES + i, key)


@triton.jit
def _largest_keys(keys: tl.tensor, count: tl.tensor) -> tl.tensor:
    order = tl.arange(0, _SOURCES)
    best = tl.zeros([_SOURCES], tl.int64)
    start = count * 0
    while start < count:
        offsets = start + tl.arange(0, _SPAN)
        new, old = tl.load(keys + offsets, mask=offsets < count, other=0), best
        for i in range(_SOURCES):
            key = tl.maximum(tl.max(new, 0), tl.max(old, 0))
            new, old = tl.where(new == key, 0, new), tl.where(old == key, 0, old)
            best = tl.where(order == i, key, best)
        start += _SPAN
    return best


@triton.jit(do_not_specialize=[*_SIZES, "max_len"])
def _follow_kernel(
    all_token_ids: tl.tensor,
    text_stride: tl.int64,
    lengths: tl.tensor,
    idx_mapping: tl.tensor,
    drafted: tl.tensor,
    num_depths: int,
    k: int,
    keys: tl.tensor,
    keys_stride: tl.int64,
    temperatures: tl.tensor,
    scores: tl.tensor,
    log_totals: tl.tensor,
    paths: tl.tensor,
    weights: tl.tensor,
    max_len: int,
    COEFFICIENTS: tl.constexpr,
) -> None:
    request = tl.program_id(0).to(tl.int64)
    slot = tl.load(idx_mapping + request).to(tl.int64)
    root = tl.load(lengths + slot, mask=slot >= 0, other=0) - 1
    temperature = tl.load(temperatures + slot, mask=slot >= 0, other=0.0)
    text = all_token_ids + slot * text_stride

    best = _largest_keys(keys + request * keys_stride, (root + _SPAN - 1) // _SPAN * _SOURCES)
    sources, valid = best.to(tl.int32), best >> 32 > 0
    run, likeness = _history(text, root, sources, valid)
    periods = tl.maximum(root - sources, 1)
    order, ranks = tl.arange(0, _SOURCES), tl.arange(0, _CANDIDATES)

    depth = root * 0
    reach = tl.max(valid.to(tl.float32), 0)
    while (depth < max_len) & (reach >= _MIN_REACH):
        tokens = tl.load(text + sources + 1 + depth % periods, mask=valid, other=-1)
        row, has_row = request * num_depths + depth, depth < num_depths
        is_known = has_row & (ranks < k)
        choices = tl.load(drafted + row * k + ranks, mask=is_known, other=-1)
        edges = tl.load(scores + row * k + ranks, mask=is_known, other=float("-inf"))
        edges -= tl.load(log_totals + row, mask=has_row, other=0.0)
        known = tl.where(edges == edges, tl.exp(tl.minimum(edges, 0.0)), 0.0)
        qs = tl.sum(tl.where(tokens[:, None] == choices[None, :], known[None, :], 0.0), 1)

        votes = tl.where(valid, (4 * run + 1) << (likeness >> 5), 0)
        totals = tl.sum(tl.where(tokens[:, None] == tokens[None, :], votes[None, :], 0), 1)
        merits = (totals + _FREE_VOTES) * (qs + _FLOOR)
        wins = order == tl.argmax(merits, 0, tie_break_left=True)
        token, q = tl.sum(tl.where(wins, tokens, 0), 0), tl.sum(tl.where(wins, qs, 0.0), 0)
        confidence = tl.max(known, 0)
        if _FREE_VOTES * (confidence + _FLOOR) > tl.max(merits, 0):
            token, q = tl.load(drafted + row * k).to(tl.int32), confidence
        agrees = (tokens == token) & valid
        runs = tl.where(agrees, run, 0)

        logit = (
            COEFFICIENTS[0]
            + COEFFICIENTS[1] * tl.log(1.0 + tl.sum(tl.where(agrees, votes, 0), 0))
            + COEFFICIENTS[2] * tl.log(1.0 + tl.sum(tl.where(agrees, 0, votes), 0))
            + COEFFICIENTS[3] * tl.log(1.0 + tl.max(runs, 0))
            + COEFFICIENTS[4] * (tl.max(runs, 0) == _WINDOW).to(tl.float32)
            + COEFFICIENTS[5] * tl.log(1.0 + tl.sum(tl.minimum(runs, 1), 0))
            + COEFFICIENTS[6] * q
            + COEFFICIENTS[7] * tl.log(1.0 + 100.0 * q)
            + COEFFICIENTS[8] * confidence
            + COEFFICIENTS[9] / (depth + 1.0)
            + COEFFICIENTS[10] * temperature
        )
        weight = tl.minimum(1.0 / (1.0 + tl.exp(-logit)), _MAX_WEIGHT)
        reach = tl.where(token >= 0, reach * (weight + (1.0 - weight) * q), 0.0)
        if reach >= _MIN_REACH:
            tl.store(paths + request * max_len + depth, token)
            tl.store(weights + request * max_len + depth, weight)
            depth += 1
        run, likeness = _advance(run, likeness, agrees)

    while depth < max_len:
        rest = depth + tl.arange(0, 32)
        tl.store(paths + request * max_len + rest, -1, mask=rest < max_len)
        tl.store(weights + request * max_len + rest, 0.0, mask=rest < max_len)
        depth += 32
