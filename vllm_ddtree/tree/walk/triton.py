"""The walk in one Triton launch: a warp for each request holds its tree in registers."""

import torch
import triton.language as tl

from vllm_ddtree.ops.jit import jit_kernel, power_of_two, require_dense
from vllm_ddtree.tree.structs import Accepted, DraftTree, Origin

_NUM_ORIGINS = tl.constexpr(len(Origin))
_FILL_ROWS = tl.constexpr(256)


def walk(
    tree: DraftTree,
    picks: torch.Tensor,
    limits: torch.Tensor | None,
    idx_mapping: torch.Tensor,
    query_start_loc: torch.Tensor,
    cu_num_logits: torch.Tensor,
    num_tokens: int,
) -> Accepted:
    num_reqs = idx_mapping.shape[0]
    batch = (idx_mapping, query_start_loc, cu_num_logits)
    inputs = (tree.tokens, tree.parents, tree.origins, picks, limits, *batch)
    require_dense(*inputs)
    out = Accepted.empty(num_reqs, tree.budget, num_tokens, idx_mapping.device)
    if num_reqs == 0:
        torch.arange(num_tokens, out=out.source_rows)
        return out
    _walk_kernel[num_reqs,](
        *inputs,
        out.tokens,
        out.num_sampled,
        out.source_rows,
        out.num_by_origin,
        picks.shape[-1],
        num_tokens,
        tree.budget,
        BLOCK=power_of_two(tree.budget, 32),
        num_warps=1,
    )
    return out


@jit_kernel()
def _walk_kernel(
    tree_tokens: tl.tensor,
    tree_parents: tl.tensor,
    tree_origins: tl.tensor,
    picks: tl.tensor,
    limits: tl.tensor,
    idx_mapping: tl.tensor,
    query_start_loc: tl.tensor,
    cu_num_logits: tl.tensor,
    out_tokens: tl.tensor,
    num_sampled: tl.tensor,
    source_rows: tl.tensor,
    num_by_origin: tl.tensor,
    picks_width: tl.tensor,
    num_tokens: tl.tensor,
    budget: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    req = tl.program_id(0).to(tl.int64)
    slot = tl.load(idx_mapping + req).to(tl.int64)
    root_row = tl.load(query_start_loc + req)
    first_logit = tl.load(cu_num_logits + req)
    num_logits = tl.where(slot < 0, 0, tl.load(cu_num_logits + req + 1) - first_logit)
    if limits is None:
        picks += first_logit
        limit = num_logits
    else:
        picks += req * picks_width
        limit = tl.minimum(tl.minimum(tl.load(limits + req), picks_width), num_logits)

    column = tl.arange(0, BLOCK)
    exists = column < tl.minimum(num_logits - 1, budget)
    tokens = tl.load(tree_tokens + slot * budget + column, exists, other=-1).to(tl.int32)
    parents = tl.load(tree_parents + slot * budget + column, exists, other=0)
    origins = tl.load(tree_origins + slot * budget + column, exists, other=0)
    parents = tl.where((tokens >= 0) & (parents <= column), parents, -1)

    out_tokens += req * (budget + 1)
    origin = tl.arange(0, 4)
    is_accepted = column < 0
    node, depth = 0, 0
    while (node <= BLOCK) & (depth < limit):
        pick = tl.load(picks + (node if limits is None else depth))
        tl.store(out_tokens + depth, pick)
        tl.store(source_rows + root_row + depth, root_row + node)
        is_accepted |= column + 1 == node
        node = (
            tl.min(tl.where((parents == node) & (tokens == pick.to(tl.int32)), column, BLOCK)) + 1
        )
        depth += 1

    # No address is stored twice, since stores by different threads have no order.
    tl.store(num_sampled + req, depth)
    tl.store(out_tokens + depth + column, -1, depth + column <= budget)
    tl.store(out_tokens + budget, -1, depth + BLOCK <= budget)
    counts = tl.sum((is_accepted[None, :] & (origins[None, :] == origin[:, None])).to(tl.int32), 1)
    tl.store(num_by_origin + req * _NUM_ORIGINS + origin, counts, origin < _NUM_ORIGINS)

    end = tl.minimum(tl.load(query_start_loc + req + 1), num_tokens)
    end = tl.where(req == tl.num_programs(0) - 1, num_tokens, end)
    first = root_row + depth
    while first < end:
        row = first + tl.arange(0, _FILL_ROWS)
        tl.store(source_rows + row, row, row < end)
        first += _FILL_ROWS
