"""Linked lists in one Triton launch: a program for each list."""

import torch
import triton.language as tl

from vllm_ddtree.ops.jit import jit_kernel, power_of_two, require_dense
from vllm_ddtree.tree.structs import Candidates, Edges


def link_lists(
    candidates: Candidates, parents: torch.Tensor | None, depth: int, out: Edges
) -> None:
    require_dense(*candidates.tensors, parents)
    width = 1 if parents is None else parents.shape[2]
    _links_kernel[out.tokens.shape[0], depth, width](
        *candidates.tensors,
        parents,
        *out.tensors,
        candidates.scores.shape[1],
        BLOCK=power_of_two(candidates.scores.shape[1] + 1, 32),
        num_warps=1,
    )


@jit_kernel()
def _links_kernel(
    scores: tl.tensor,
    tokens: tl.tensor,
    log_totals: tl.tensor,
    parents: tl.tensor,
    out_tokens: tl.tensor,
    out_scores: tl.tensor,
    out_links: tl.tensor,
    k: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    depth, num_depths, width = tl.program_id(1), tl.num_programs(1), tl.num_programs(2)
    first_row = (tl.program_id(0).to(tl.int64) * num_depths + depth) * width
    row, rank = first_row + tl.program_id(2), tl.arange(0, BLOCK)
    token = tl.load(tokens + row * k + rank, rank < k, other=-1)
    score = tl.load(scores + row * k + rank, rank < k, other=0.0) - tl.load(log_totals + row)
    is_usable = (token >= 0) & (score > -float("inf"))

    below = tl.zeros((BLOCK,), tl.int32)
    if parents is not None:
        below -= 1
        place = width - 1
        while place >= 0:
            is_same = is_usable & (token == tl.load(parents + first_row + place))
            below = tl.where(is_same, place, below)
            place -= 1
    is_linked = (below >= 0) & (depth + 1 < num_depths)
    link = tl.where(is_linked, ((depth + 1) * width + below) * (k + 1), -1)

    at, in_list = row * (k + 1) + rank, rank <= k
    tl.store(out_tokens + at, tl.where(is_usable, token, -1), in_list)
    tl.store(out_scores + at, tl.where(is_usable, tl.minimum(score, 0.0), -float("inf")), in_list)
    tl.store(out_links + at, link, in_list)
