"""The tree in two Triton launches.

The first lists, best first, the children of a node of each depth, off and on the lookup path. The
second grows each tree from those lists in one warp, so that its serial loop needs no barrier.

A cost is minus a score. It is never negative, so its bits sort as an int32, which a warp reduces
in one instruction.
"""

import torch
import triton
import triton.language as tl

from vllm_ddtree.tree.jit import jit_kernel, power_of_two, require_dense
from vllm_ddtree.tree.structs import Candidates, DraftTree, Lookup, Origin

# An offer is the best child that a node has not yet added, packed so that the least wins a tie:
# [parent's depth: 9 bits][parent: 9][rank among siblings: 9][parent's flags: 2][child's flags: 2]
_MAX_BUDGET = 512
_FIELD = tl.constexpr(_MAX_BUDGET - 1)
_DEPTH, _PARENT, _RANK = tl.constexpr(22), tl.constexpr(13), tl.constexpr(4)
_NEXT_RANK = tl.constexpr(1 << _RANK.value)
_ON_LOOKUP, _ON_SPINE = tl.constexpr(1), tl.constexpr(2)
_NEVER = tl.constexpr(0x7F800000)  # the bits of an infinite cost

_SPINE, _SIDE, _LOOKUP = (tl.constexpr(origin.value) for origin in Origin)


def build_tree(
    tree: DraftTree,
    candidates: Candidates,
    idx_mapping: torch.Tensor,
    spine_only: torch.Tensor,
    lookup: Lookup | None,
    max_depth: int,
) -> None:
    if tree.budget > _MAX_BUDGET:
        raise ValueError(f"the budget is {tree.budget}, but Triton builds at most {_MAX_BUDGET}")
    num_reqs = idx_mapping.shape[0]
    num_rows, k = candidates.scores.shape
    lookup_tensors = (None, None) if lookup is None else (lookup.tokens, lookup.weights)
    lookup_len = 0 if lookup is None else lookup.tokens.shape[1]
    inputs = (candidates.scores, candidates.tokens, candidates.log_total, *lookup_tensors)
    require_dense(*inputs, spine_only, idx_mapping, tree.tokens, tree.parents, tree.origins)

    num_depths = num_rows // num_reqs
    depth = min(max_depth, max(num_depths, lookup_len))
    drafted = min(num_depths, depth)
    # A list has room for the lookup's token and an end mark. The deepest nodes' lists are empty.
    size = 2 * (drafted * (k + 2) + (depth + 1 - drafted) * 2)
    costs = candidates.scores.new_empty(num_reqs, size)
    labels = candidates.scores.new_empty(num_reqs, size, dtype=torch.int32)  # token, then flags
    lists = (costs, labels, size, drafted, k, idx_mapping)
    _list_kernel[num_reqs, depth + 1](
        *lists,
        *inputs,
        spine_only,
        num_depths,
        lookup_len,
        depth,
        BLOCK=power_of_two(k + 2, 32),
        num_warps=1 if k <= 126 else 4,
    )
    _grow_kernel[num_reqs,](
        *lists,
        tree.tokens,
        tree.parents,
        tree.origins,
        tree.budget,
        BLOCK=power_of_two(tree.budget, 32),
        num_warps=1,
    )


@triton.jit
def _list_start(
    depth: tl.tensor, on_lookup: tl.tensor, drafted: tl.tensor, k: tl.tensor
) -> tl.tensor:
    index = 2 * depth + on_lookup
    return 2 * index + k * tl.minimum(index, 2 * drafted)


@triton.jit
def _load_candidates(
    scores: tl.tensor, tokens: tl.tensor, log_total: tl.tensor, rank: tl.tensor, count: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    token = tl.load(tokens + rank, rank < count, other=-1).to(tl.int32)
    cost = log_total - tl.load(scores + rank, token >= 0, other=0.0)
    return tl.where((token >= 0) & (cost == cost), tl.maximum(cost, 0.0), float("inf")), token


@jit_kernel()
def _list_kernel(
    costs: tl.tensor,
    labels: tl.tensor,
    size: tl.tensor,
    drafted: tl.tensor,
    k: tl.tensor,
    idx_mapping: tl.tensor,
    scores: tl.tensor,
    tokens: tl.tensor,
    log_totals: tl.tensor,
    lookup_tokens: tl.tensor,
    lookup_weights: tl.tensor,
    spine_only: tl.tensor,
    num_depths: tl.tensor,
    lookup_len: tl.tensor,
    max_depth: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    req, depth = tl.program_id(0).to(tl.int64), tl.program_id(1)
    slot = tl.load(idx_mapping + req)
    if slot < 0:
        return
    is_wide = tl.load(spine_only + slot) == 0
    count = tl.where(depth < drafted, tl.where(is_wide, k, 1), 0)
    row = req * num_depths + depth
    scores += row * k
    tokens += row * k
    log_total = tl.load(log_totals + row, depth < drafted, other=0.0)

    place = tl.arange(0, BLOCK)
    in_list = place < tl.where(depth < drafted, k + 2, 2)
    cost, token = _load_candidates(scores, tokens, log_total, place, count)
    label = (token << 2) | tl.where(place == 0, _ON_SPINE, 0)
    at = req * size + _list_start(depth, 0, drafted, k) + place
    tl.store(costs + at, cost, in_list)
    tl.store(labels + at, label, in_list)

    if lookup_tokens is not None:
        has_token = is_wide & (depth < tl.minimum(lookup_len, max_depth))
        copied = tl.load(lookup_tokens + req * lookup_len + depth, has_token, other=-1).to(tl.int32)
        if copied >= 0:
            weight = tl.load(lookup_weights + req * lookup_len + depth)
            old_place = tl.min(tl.where(token == copied, place, BLOCK))
            q = tl.exp(-tl.min(tl.where(token == copied, cost, float("inf"))))
            copied_cost = tl.maximum(-tl.log(weight + (1 - weight) * q), 0.0)
            copied_label = (copied << 2) | _ON_LOOKUP | tl.where(old_place == 0, _ON_SPINE, 0)
            extra = -tl.log(1 - weight)
            new_place = tl.sum(((token != copied) & (cost + extra < copied_cost)).to(tl.int32))
            # The other candidates close up over the lookup's token, and part where it now goes.
            rank = place - (place > new_place).to(tl.int32)
            rank += (rank >= old_place).to(tl.int32)
            cost, token = _load_candidates(scores, tokens, log_total, rank, count)
            label = (token << 2) | tl.where(rank == 0, _ON_SPINE, 0)
            cost = tl.where(place == new_place, copied_cost, cost + extra)
            label = tl.where(place == new_place, copied_label, label)
    at = req * size + _list_start(depth, 1, drafted, k) + place
    tl.store(costs + at, cost, in_list)
    tl.store(labels + at, label, in_list)


@triton.jit
def _add(bits: tl.tensor, cost: tl.tensor) -> tl.tensor:
    total = bits.to(tl.float32, bitcast=True) + cost
    return total.to(tl.int32, bitcast=True) & 0x7FFFFFFF  # a NaN must sort last, whatever its sign


@jit_kernel()
def _grow_kernel(
    costs: tl.tensor,
    labels: tl.tensor,
    size: tl.tensor,
    drafted: tl.tensor,
    k: tl.tensor,
    idx_mapping: tl.tensor,
    tree_tokens: tl.tensor,
    tree_parents: tl.tensor,
    tree_origins: tl.tensor,
    budget: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    req = tl.program_id(0).to(tl.int64)
    slot = tl.load(idx_mapping + req).to(tl.int64)
    if slot < 0:
        return
    costs += req * size
    labels += req * size
    tree_tokens += slot * budget
    tree_parents += slot * budget
    tree_origins += slot * budget

    # The frontier stays in registers. Lane i holds node i's own cost, and its offer with its cost.
    lane = tl.arange(0, BLOCK)
    node_costs = tl.zeros([BLOCK], tl.int32)
    at = _list_start(0, 1, drafted, k)
    offers = node_costs + (((_ON_SPINE | _ON_LOOKUP) << 2) | (tl.load(labels + at) & 3))
    offer_costs = tl.where(lane == 0, _add(node_costs, tl.load(costs + at)), _NEVER)

    cost = tl.min(offer_costs)
    node = 0
    while (node < budget) & (cost < _NEVER):
        offer = tl.min(tl.where(offer_costs == cost, offers, 0x7FFFFFFF))
        depth, parent = offer >> _DEPTH, (offer >> _PARENT) & _FIELD
        parent_flags, flags = (offer >> 2) & 3, offer & 3
        at = _list_start(depth, parent_flags & _ON_LOOKUP, drafted, k) + ((offer >> _RANK) & _FIELD)
        below = _list_start(depth + 1, flags & _ON_LOOKUP, drafted, k)
        token = tl.load(labels + at) >> 2
        sibling_edge, sibling_label = tl.load(costs + at + 1), tl.load(labels + at + 1)
        child_edge, child_label = tl.load(costs + below), tl.load(labels + below)

        origin = tl.where((flags & _ON_LOOKUP) != 0, _LOOKUP, _SIDE)
        tl.store(tree_origins + node, tl.where((flags & _ON_SPINE) != 0, _SPINE, origin))
        tl.store(tree_parents + node, parent)
        tl.store(tree_tokens + node, token)
        node += 1

        # A field can overflow only after node 512, and then nothing reads it.
        sibling = (offer - flags + _NEXT_RANK) | (sibling_label & parent_flags)
        child = ((depth + 1) << _DEPTH) | (node << _PARENT) | (flags << 2) | (child_label & flags)
        is_parent, is_new = lane == parent, lane == node
        offers = tl.where(is_new, child, tl.where(is_parent, sibling, offers))
        offer_costs = tl.where(is_parent, _add(node_costs, sibling_edge), offer_costs)
        offer_costs = tl.where(is_new, _add(cost, child_edge), offer_costs)
        node_costs = tl.where(is_new, cost, node_costs)
        cost = tl.min(offer_costs)

    is_missing = (lane >= node) & (lane < budget)
    tl.store(tree_tokens + lane, -1, is_missing)
    tl.store(tree_parents + lane, 0, is_missing)
    tl.store(tree_origins + lane, 0, is_missing)
