"""Writes to the scorer's tables in Triton: a program for each request, and atomic maxima."""

import torch
import triton
import triton.language as tl

from vllm_ddtree.ops.jit import jit_kernel, power_of_two, require_dense
from vllm_ddtree.tree.scorer import layout
from vllm_ddtree.tree.scorer.layout import Cursor, Memory, Texts, Trust
from vllm_ddtree.tree.structs import Candidates, DraftTree, Edges

ORDERS, WAYS = tl.constexpr(layout.ORDERS), tl.constexpr(layout.WAYS)
RECYCLED_SIZE = tl.constexpr(layout.RECYCLED_SIZE)
LEVELS, FIELD = tl.constexpr(layout.LEVELS), tl.constexpr(layout.FIELD)
CURSORS, TRUSTS = tl.constexpr(len(Cursor)), tl.constexpr(len(Trust))
INDEXED, DISTANCE, LAST_ROOT, LAST_CHOICE = (tl.constexpr(cursor.value) for cursor in Cursor)
HITS, EXPECTED, TRIALS, LAST_CHANCE = (tl.constexpr(trust.value) for trust in Trust)
_SPARSEST, _KEEP = tl.constexpr(layout.SPARSEST), tl.constexpr(layout.KEEP)
_FAINTEST = tl.constexpr(layout.FAINTEST)
_SPAN = tl.constexpr(512)  # positions that are indexed at a time


def text_arguments(texts: Texts, idx_mapping: torch.Tensor) -> tuple[torch.Tensor | int, ...]:
    require_dense(texts.tokens[0], texts.lengths, texts.prompt_lengths, idx_mapping)
    return texts.tokens, texts.tokens.stride(0), texts.lengths, texts.prompt_lengths, idx_mapping


def remember(edges: Edges | None, memory: Memory, texts: Texts, idx_mapping: torch.Tensor) -> None:
    lists = (None, None, 0) if edges is None else (edges.tokens, edges.scores, edges.size)
    _remember_kernel[len(idx_mapping),](
        *text_arguments(texts, idx_mapping),
        memory.index,
        memory.index.shape[2],
        memory.cursors,
        memory.trust,
        *lists,
    )


def recycle(
    tree: DraftTree,
    predictions: Candidates,
    memory: Memory,
    texts: Texts,
    idx_mapping: torch.Tensor,
    cu_num_logits: torch.Tensor,
) -> None:
    tensors = (tree.tokens, tree.parents, cu_num_logits, *predictions.tensors)
    require_dense(*tensors)
    _recycle_kernel[len(idx_mapping),](
        *text_arguments(texts, idx_mapping),
        memory.recycled,
        *tensors,
        tree.budget,
        K=predictions.tokens.shape[1],
        BLOCK=power_of_two(tree.budget + 1, 32),
    )


@triton.jit
def scramble(token: tl.tensor, back: tl.tensor) -> tl.tensor:
    bits = ((token + 1).to(tl.uint32) + tl.cast(back, tl.uint32) * 0x632BE5AB) * 0x9E3779B1
    return (bits ^ (bits >> 15)) * 0x85EBCA6B


@triton.jit
def find_root(
    lengths: tl.tensor, prompt_lengths: tl.tensor, idx_mapping: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """This program's slot and its root's position, which is 0 unless it is decoding."""
    slot = tl.load(idx_mapping + tl.program_id(0)).to(tl.int64)
    length = tl.load(lengths + slot, slot >= 0, other=0)
    return slot, tl.where(
        length > tl.load(prompt_lengths + slot, slot >= 0, other=0), length - 1, 0
    )


@jit_kernel()
def _remember_kernel(
    texts: tl.tensor,
    text_stride: tl.tensor,
    lengths: tl.tensor,
    prompt_lengths: tl.tensor,
    idx_mapping: tl.tensor,
    index: tl.tensor,
    index_size: tl.tensor,
    cursors: tl.tensor,
    trust: tl.tensor,
    tokens: tl.tensor,
    scores: tl.tensor,
    size: tl.tensor,
) -> None:
    slot, root = find_root(lengths, prompt_lengths, idx_mapping)
    if root == 0:
        return
    text = texts + slot * text_stride
    cursors += slot * CURSORS
    trust += slot * TRUSTS
    first, last_root = tl.load(cursors + INDEXED) + 1, tl.load(cursors + LAST_ROOT)
    has_news = (last_root > 0) & (last_root < root)
    is_hit = tl.load(text + last_root + 1, has_news, other=-1) == tl.load(cursors + LAST_CHOICE)
    field = tl.arange(0, TRUSTS)
    news = tl.where(field == EXPECTED, tl.load(trust + LAST_CHANCE), 1.0)
    sums = _KEEP * tl.load(trust + field) + tl.where((field == HITS) & ~is_hit, 0.0, news)
    tl.debug_barrier()  # every warp has read what it is about to overwrite

    tl.store(cursors + INDEXED, root)
    if tokens is not None:
        entry = tl.program_id(0).to(tl.int64) * size
        tl.store(trust + field, sums, has_news & (field != LAST_CHANCE))
        tl.store(trust + LAST_CHANCE, tl.exp(tl.load(scores + entry)))
        tl.store(cursors + LAST_ROOT, root)
        tl.store(cursors + LAST_CHOICE, tl.load(tokens + entry))
    while first <= root:
        position = first + tl.arange(0, _SPAN)
        key = tl.zeros([_SPAN], tl.uint32)
        for order in tl.static_range(ORDERS):
            for back in tl.static_range((1 << order) // 2, 1 << order):
                is_text = (position > back) & (position <= root)
                key += scramble(tl.load(text + position - 1 - back, is_text, other=-1), back)
            stride = _SPARSEST if order == ORDERS - 1 else 1
            place = ((key >> 16).to(tl.int32) + position // stride % WAYS) & (index_size - 1)
            table = index + (slot * ORDERS + order) * index_size
            is_kept = (position <= root) & (position % stride == 0)
            tl.atomic_max(table + place, position, is_kept, sem="relaxed")
        first += _SPAN


@jit_kernel()
def _recycle_kernel(
    texts: tl.tensor,
    text_stride: tl.tensor,
    lengths: tl.tensor,
    prompt_lengths: tl.tensor,
    idx_mapping: tl.tensor,
    recycled: tl.tensor,
    tree_tokens: tl.tensor,
    tree_parents: tl.tensor,
    cu_num_logits: tl.tensor,
    scores: tl.tensor,
    tokens: tl.tensor,
    log_totals: tl.tensor,
    budget: tl.tensor,
    K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    slot, root = find_root(lengths, prompt_lengths, idx_mapping)
    first = tl.load(cu_num_logits + tl.program_id(0))
    count = tl.load(cu_num_logits + tl.program_id(0) + 1) - first
    if (root == 0) | (count < 2):
        return
    node, at_root = tl.arange(0, BLOCK), texts + slot * text_stride + root
    column, is_node = slot * budget - 1, (node > 0) & (node < count)
    token = tl.load(tree_tokens + column + node, is_node, other=-1).to(tl.int32)
    token = tl.where(node == 0, tl.load(at_root), token)
    parent = tl.load(tree_parents + column + node, is_node, other=0)
    before = tl.load(tree_tokens + column + parent, parent > 0, other=0).to(tl.int32)
    before = tl.where(parent > 0, before, tl.load(at_root - (node == 0).to(tl.int32)))

    key, close, row = scramble(token, 0), scramble(before, 1), first + node
    common = tl.minimum(root, FIELD).to(tl.int64) << 43 | (close >> 25).to(tl.int64) << 20
    log_total = tl.load(log_totals + row, token >= 0, other=0.0)
    table = recycled + slot * RECYCLED_SIZE
    for rank in tl.static_range(K):
        predicted = tl.load(tokens + row * K + rank, token >= 0, other=-1)
        chance = tl.exp(tl.load(scores + row * K + rank, token >= 0, other=0.0) - log_total)
        is_kept = (chance >= _FAINTEST) & (predicted >= 0) & (predicted <= FIELD)
        level = tl.where(is_kept, tl.sqrt(chance) * LEVELS + 0.5, 0.0).to(tl.int64)
        entry, own = common | level << 39 | predicted, scramble(predicted, 2)
        _keep(table, key, (close + own) >> 28, entry, is_kept)
        _keep(table, close, own >> 29, entry, is_kept)


@triton.jit
def _keep(
    table: tl.tensor, key: tl.tensor, way: tl.tensor, entry: tl.tensor, mask: tl.tensor
) -> None:
    place = ((key >> 19) + way).to(tl.int32) % RECYCLED_SIZE
    tl.atomic_max(table + place, entry | ((key >> 7) & 0xFFF).to(tl.int64) << 27, mask, "relaxed")
