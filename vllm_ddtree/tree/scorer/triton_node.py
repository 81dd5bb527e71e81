"""Scores one node's children in Triton, a lane for each place that may name a candidate.

The lanes are the drafter's guesses, the class of all other tokens, the sources and the recycled
entries. A token belongs to the first lane that names it, which sums up the others.
"""

import triton
import triton.language as tl

from vllm_ddtree.tree.candidates.triton_noise import gumbel
from vllm_ddtree.tree.scorer import layout
from vllm_ddtree.tree.scorer.triton_tables import FIELD, LEVELS, RECYCLED_SIZE, WAYS, scramble

WINDOW, _HIDDEN = tl.constexpr(layout.WINDOW), tl.constexpr(layout.HIDDEN)
_OWN, _SHARED = tl.constexpr(layout.NUM_OWN), tl.constexpr(layout.NUM_SHARED)
_LEAST = tl.constexpr(layout.LEAST)
_ALIKE = tl.constexpr(layout.WINDOW * (layout.WINDOW + 1) / 2)
_OTHER, _FIRST_SOURCE = tl.constexpr(layout.DRAFTED), tl.constexpr(layout.DRAFTED + 1)
_FIRST_RECYCLED = tl.constexpr(layout.DRAFTED + 1 + layout.ORDERS * layout.WAYS)
_FIRST_SIBLING = tl.constexpr(layout.MOST_CANDIDATES - layout.SIBLING_WAYS)
LANES = tl.constexpr(layout.MOST_CANDIDATES)


@triton.jit
def _drafted(
    tokens: tl.tensor, scores: tl.tensor, links: tl.tensor, entry: tl.tensor, end: tl.tensor
) -> tl.tuple:
    """The guesses in their lanes, and the link of the entry after them."""
    lane = tl.arange(0, LANES)
    in_reach = (entry >= 0) & (lane <= _OTHER) & (entry + lane < end)
    token = tl.load(tokens + entry + lane, in_reach, other=-1)
    link = tl.load(links + entry + lane, in_reach, other=-1)
    count = tl.min(tl.where(token < 0, lane, _OTHER))
    log_chance = tl.load(scores + entry + lane, lane < count, other=0.0)
    return (
        tl.where(lane < count, token, -1),
        log_chance,
        link,
        tl.max(tl.where(lane == count, link, -1)),
    )


@triton.jit
def _sources(
    text: tl.tensor,
    root: tl.tensor,
    vocab_size: tl.tensor,
    index: tl.tensor,
    index_size: tl.tensor,
    window: tl.tensor,
    followed: tl.tensor,
) -> tl.tuple:
    """Each source's token, position, run and likeness. Other lanes have -1, and then zeros."""
    lane, back = tl.arange(0, LANES), tl.arange(0, WINDOW)
    is_source = (lane >= _FIRST_SOURCE) & (lane < _FIRST_RECYCLED)
    way = tl.where(is_source, lane - _FIRST_SOURCE, 0)
    in_key = back[None, :] < (1 << (way // WAYS))[:, None]
    key = tl.sum(tl.where(in_key, scramble(window, back)[None, :], 0), 1)
    place = ((key >> 16).to(tl.int32) + way % WAYS) & (index_size - 1)
    position = tl.load(index + way // WAYS * index_size + place, is_source, other=0)
    position = tl.where(lane == _FIRST_SOURCE, followed, position)
    is_source &= (position >= 1) & (position <= root)

    at = position[:, None] - 1 - back[None, :]
    before = tl.load(text + at, is_source[:, None] & (at >= 0), other=-1)
    matches = (before == window[None, :]) & (before >= 0)
    run = tl.min(tl.where(matches, WINDOW, back[None, :]), 1)
    likeness = tl.sum(tl.where(matches, WINDOW - back[None, :], 0), 1)
    token = tl.load(text + position, is_source, other=-1)
    is_source &= (tl.where(lane == _FIRST_SOURCE, likeness, run) > 0) & (token < vocab_size)
    position = tl.where(is_source & (token >= 0), position, 0)
    is_source = (position > 0) & (_first_lane(position[:, None] == position[None, :]) == lane)
    return (
        tl.where(is_source, token, -1),
        tl.where(is_source, position, 0),
        tl.where(is_source, run, 0),
        tl.where(is_source, likeness, 0),
    )


@triton.jit
def _recycled(recycled: tl.tensor, window: tl.tensor) -> tl.tuple:
    """Each entry's token, position, level, and that again if it is close."""
    lane, back = tl.arange(0, LANES), tl.arange(0, WINDOW)
    keys = scramble(window, back)
    own, close = tl.sum(tl.where(back == 0, keys, 0)), tl.sum(tl.where(back == 1, keys, 0))
    key = tl.where(lane < _FIRST_SIBLING, own, close)
    way = lane - tl.where(lane < _FIRST_SIBLING, _FIRST_RECYCLED, _FIRST_SIBLING)
    place = ((key >> 19).to(tl.int32) + way) & (RECYCLED_SIZE - 1)
    entry = tl.load(recycled + place, lane >= _FIRST_RECYCLED, other=0)
    entry = tl.where(((entry >> 27) & 0xFFF) == ((key >> 7) & 0xFFF).to(tl.int64), entry, 0)
    level = ((entry >> 39) & 15).to(tl.int32)
    is_close = ((entry >> 20) & 127) == (close >> 25).to(tl.int64)
    token = tl.where(entry != 0, entry & FIELD, -1).to(tl.int32)
    return token, (entry >> 43).to(tl.int32), level, tl.where(is_close, level, 0)


@triton.jit
def _first_lane(is_same: tl.tensor) -> tl.tensor:
    return tl.min(tl.where(is_same, tl.arange(0, LANES)[None, :], LANES), 1)


@triton.jit
def _total(is_same: tl.tensor, values: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(is_same, values.to(tl.int32)[None, :], 0), 1).to(tl.float32)


@triton.jit
def _most(is_same: tl.tensor, values: tl.tensor) -> tl.tensor:
    return tl.max(tl.where(is_same, values.to(tl.int32)[None, :], 0), 1).to(tl.float32)


@triton.jit
def _nearness(root: tl.tensor, position: tl.tensor, scale: tl.constexpr) -> tl.tensor:
    return tl.where(position > 0, 1 / (1 + (root - position) / scale), 0.0)


@triton.jit
def _logits(weights: tl.tensor, own: tl.tuple, shared: tl.tuple) -> tl.tensor:
    unit = weights + tl.arange(0, _HIDDEN)
    common = tl.load(unit + (_OWN + _SHARED) * _HIDDEN)
    for row in tl.static_range(_SHARED):
        common += tl.cast(shared[row], tl.float32) * tl.load(unit + (_OWN + row) * _HIDDEN)
    hidden = tl.broadcast_to(common[None, :], (LANES, _HIDDEN))
    for row in tl.static_range(_OWN):
        hidden += own[row].to(tl.float32)[:, None] * tl.load(unit + row * _HIDDEN)[None, :]
    out = tl.load(unit + (_OWN + _SHARED + 1) * _HIDDEN)
    return 4 * own[0] + tl.sum(tl.maximum(hidden, 0.0) * out[None, :], 1)


@triton.jit
def score_children(
    request: tl.tuple,
    lists: tl.tuple,
    node: tl.tuple,
    weights: tl.tensor,
    HAS_DRAFTER: tl.constexpr,
    USE_FP64: tl.constexpr,
) -> tl.tuple:
    """By lane: the score, token and link, whether it is a first choice, and whether a lookup.
    Then the distance back to the source that the children follow.
    """
    text, root, vocab_size, index, index_size, recycled, heat, seed, luck, hit_rate = request
    window, depth, entry, distance, on_spine = node
    lane, here = tl.arange(0, LANES), root + depth + 1
    drafted, log_chance = tl.full([LANES], -1, tl.int32), tl.zeros([LANES], tl.float32)
    link, other_link, is_marginal = drafted, -1, False
    if HAS_DRAFTER:
        tokens, scores, links, size, is_conditional = lists
        drafted, log_chance, link, other_link = _drafted(tokens, scores, links, entry, size)
        is_marginal = is_conditional == 0
        other_link = tl.where(is_marginal, other_link, -1)
    is_drafted = drafted >= 0
    chance = tl.where(is_drafted, tl.exp(log_chance), 0.0)
    log_rest = tl.log(tl.maximum(1 - tl.sum(chance), 1e-4))
    unlisted = tl.where(lane == _OTHER, log_rest, tl.minimum(tl.min(log_chance), log_rest))
    log_chance = tl.where(is_drafted, log_chance, unlisted)

    copied, position, run, likeness = _sources(
        text, root, vocab_size, index, index_size, window, here - distance
    )
    predicted, when, level, close_level = _recycled(recycled, window)
    token = tl.maximum(drafted, tl.maximum(copied, predicted))
    is_same = (token[:, None] == token[None, :]) & (token >= 0)[None, :]
    is_source, weight = copied >= 0, tl.where(copied >= 0, (run * run + 1) * (8 + likeness), 0)
    is_own = ((predicted >= 0) & (lane < _FIRST_SIBLING)).to(tl.int32)
    votes, entries = _total(is_same, is_source), _total(is_same, is_own)
    sibling_level = _most(is_same, level * (1 - is_own))
    level, close_level = level * is_own, close_level * is_own
    is_copied, is_first = votes + entries + sibling_level > 0, is_drafted & (lane == 0)
    noise = tl.zeros([LANES], tl.float32)
    if heat > 0:
        noise = tl.where(token >= 0, heat * gumbel(seed, here - 1, token, USE_FP64), 0.0)
    own = (
        tl.maximum(log_chance, _LEAST) / 4,
        chance,
        is_drafted,
        is_first,
        lane == _OTHER,
        tl.log(1 + votes),
        tl.log(1 + _total(is_same, run >= 2)),
        tl.log(1 + _total(is_same, run >= 4)),
        tl.log(1 + _most(is_same, run)),
        _most(is_same, likeness) / _ALIKE,
        _total(is_same, weight) / (tl.sum(weight) + 16.0),
        _nearness(root, _most(is_same, position), 32),
        _most(is_same, is_source & (lane == _FIRST_SOURCE)),
        tl.log(1 + entries),
        _total(is_same, level) / (tl.sum(level) + 8.0),
        _most(is_same, level) / LEVELS,
        _most(is_same, close_level) / LEVELS,
        _nearness(root, _most(is_same, when * is_own), 32),
        sibling_level / LEVELS,
        _nearness(root, _most(is_same, when * (1 - is_own)), 4),
        noise,
        is_copied,
    )
    has_list = tl.max(drafted) >= 0
    most_alike = tl.max(likeness)
    shared = (
        has_list,
        tl.max(chance),
        has_list & is_marginal,
        has_list & is_marginal & (on_spine == 0),
        tl.where(has_list, luck, 0.0),
        tl.where(has_list, hit_rate, 0.0),
        1.0 / (depth + 1),
        heat,
        tl.log(1.0 + tl.max(run)),
        most_alike / _ALIKE,
        tl.log(1.0 + tl.sum(is_source.to(tl.int32))),
        tl.log(1.0 + tl.sum(is_own)),
        tl.max(close_level) / LEVELS,
        tl.log(1.0 + tl.minimum(root, 1023)) - 5,
    )
    is_child = _first_lane(is_same) == lane
    logits = tl.where(is_child | (lane == _OTHER), _logits(weights, own, shared), -float("inf"))
    logits -= tl.max(logits)
    score = tl.where(is_child, logits - tl.log(tl.sum(tl.exp(logits))), -float("inf"))
    is_lookup = is_copied & (~is_drafted | (score > log_chance))
    best = tl.max(tl.where(likeness == most_alike, position, 0))
    link = tl.where(is_drafted, link, other_link)
    return score, token, link, is_first, is_lookup, tl.where(best > 0, here - best, 0)
