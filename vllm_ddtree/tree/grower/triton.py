"""The tree in one Triton launch: a warp for each request, so that its serial loop needs no barrier.

A cost is minus a score. It is never negative, so its bits sort as an int32, which a warp reduces
in one instruction.
"""

import torch
import triton
import triton.language as tl

from vllm_ddtree.ops.jit import jit_kernel, power_of_two, require_dense
from vllm_ddtree.tree.structs import DraftTree, Edges, Origin

# A node's key is packed so that the least wins a tie: [depth: 10 bits][number: 10][on the spine: 1]
# The last bit is for its next child, so it lasts until the first has joined.
_MAX_BUDGET = 512
_DEPTH, _NUMBER = tl.constexpr(11), tl.constexpr(1023)
_NEVER = tl.constexpr(0x7F800000)  # the bits of an infinite cost

_SPINE, _SIDE = tl.constexpr(Origin.SPINE.value), tl.constexpr(Origin.SIDE.value)


def grow_tree(
    tree: DraftTree,
    edges: Edges,
    idx_mapping: torch.Tensor,
    spine_only: torch.Tensor,
    max_depth: int,
) -> None:
    if tree.budget > _MAX_BUDGET:
        raise ValueError(f"the budget is {tree.budget}, but Triton grows at most {_MAX_BUDGET}")
    nodes = (tree.tokens, tree.parents, tree.origins, tree.scores)
    tensors = (*edges.tensors, *nodes, idx_mapping, spine_only)
    require_dense(*tensors)
    _grow_kernel[idx_mapping.shape[0],](
        *tensors,
        edges.size,
        tree.budget,
        max_depth,
        BLOCK=power_of_two(tree.budget, 32),
        num_warps=1,
    )


@triton.jit
def _cost_after(bits: tl.tensor, score: tl.tensor) -> tl.tensor:
    total = bits.to(tl.float32, bitcast=True) - score
    return total.to(tl.int32, bitcast=True) & 0x7FFFFFFF  # a NaN must sort last, whatever its sign


@jit_kernel()
def _grow_kernel(
    tokens: tl.tensor,
    scores: tl.tensor,
    links: tl.tensor,
    tree_tokens: tl.tensor,
    tree_parents: tl.tensor,
    tree_origins: tl.tensor,
    tree_scores: tl.tensor,
    idx_mapping: tl.tensor,
    spine_only: tl.tensor,
    size: tl.tensor,
    budget: tl.tensor,
    max_depth: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    req = tl.program_id(0).to(tl.int64)
    slot = tl.load(idx_mapping + req).to(tl.int64)
    if slot < 0:
        return
    tokens += req * size
    scores += req * size
    links += req * size
    first_column = slot * budget
    is_wide = tl.load(spine_only + slot) == 0

    # The frontier stays in registers. Lane i holds node i's key and cost, and its offer: the entry
    # of its best child yet. An offer's link is read ahead, so that no load waits for another.
    lane = tl.arange(0, BLOCK)
    costs = tl.zeros([BLOCK], tl.int32)
    keys = costs + 1
    offers, offer_links = costs, costs + tl.load(links)
    offer_costs = tl.where(lane == 0, _cost_after(costs, tl.load(scores)), _NEVER)

    cost = tl.min(offer_costs)
    node = 0
    while (node < budget) & (cost < _NEVER):
        key = tl.min(tl.where(offer_costs == cost, keys, 0x7FFFFFFF))
        depth, parent = (key >> _DEPTH) + 1, (key >> 1) & _NUMBER
        is_parent = lane == parent
        entry = tl.max(tl.where(is_parent, offers, -1))
        link = tl.max(tl.where(is_parent, offer_links, -1))
        has_child = (link >= 0) & (depth < max_depth)
        token = tl.load(tokens + entry)
        sibling_score = tl.load(scores + entry + 1, is_wide, other=-float("inf"))
        child_score = tl.load(scores + link, has_child, other=-float("inf"))
        sibling_link = tl.load(links + entry + 1)
        child_link = tl.load(links + link, has_child, other=-1)

        on_spine = key & 1
        tl.store(tree_origins + first_column + node, tl.where(on_spine != 0, _SPINE, _SIDE))
        tl.store(tree_parents + first_column + node, parent)
        tl.store(tree_tokens + first_column + node, token)
        tl.store(tree_scores + first_column + node, -cost.to(tl.float32, bitcast=True))
        node += 1

        is_new = lane == node
        offers = tl.where(is_new, link, tl.where(is_parent, entry + 1, offers))
        offer_links = tl.where(is_new, child_link, tl.where(is_parent, sibling_link, offer_links))
        offer_costs = tl.where(is_parent, _cost_after(costs, sibling_score), offer_costs)
        offer_costs = tl.where(is_new, _cost_after(cost, child_score), offer_costs)
        keys = tl.where(is_parent, key - on_spine, keys)
        keys = tl.where(is_new, (depth << _DEPTH) | (node << 1) | on_spine, keys)
        costs = tl.where(is_new, cost, costs)
        cost = tl.min(offer_costs)

    is_missing = (lane >= node) & (lane < budget)
    tl.store(tree_tokens + first_column + lane, -1, is_missing)
    tl.store(tree_parents + first_column + lane, 0, is_missing)
    tl.store(tree_origins + first_column + lane, 0, is_missing)
    tl.store(tree_scores + first_column + lane, -float("inf"), is_missing)
