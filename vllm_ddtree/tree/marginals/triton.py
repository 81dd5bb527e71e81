"""The marginals' edges in one Triton launch: a program for each list."""

import triton.language as tl

from vllm_ddtree.ops.jit import jit_kernel, power_of_two, require_dense
from vllm_ddtree.tree.structs import Candidates, Edges, Mark

_FIRST_CHOICE = tl.constexpr(Mark.FIRST_CHOICE.value)


def marginal_edges(candidates: Candidates, out: Edges) -> None:
    inputs = (candidates.scores, candidates.tokens, candidates.log_total)
    require_dense(*inputs)
    _marginals_kernel[out.tokens.shape[0], out.depth](
        *inputs, *out.tensors, out.fan_out, BLOCK=power_of_two(out.fan_out + 1, 32), num_warps=1
    )


@jit_kernel()
def _marginals_kernel(
    scores: tl.tensor,
    tokens: tl.tensor,
    log_totals: tl.tensor,
    out_tokens: tl.tensor,
    out_scores: tl.tensor,
    out_links: tl.tensor,
    out_marks: tl.tensor,
    k: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    depth, num_depths = tl.program_id(1), tl.num_programs(1)
    row = tl.program_id(0).to(tl.int64) * num_depths + depth
    rank = tl.arange(0, BLOCK)
    token = tl.load(tokens + row * k + rank, rank < k, other=-1)
    score = tl.load(scores + row * k + rank, rank < k, other=0.0) - tl.load(log_totals + row)
    is_usable = (token >= 0) & (score > -float("inf"))

    at, in_list = row * (k + 1) + rank, rank <= k
    tl.store(out_tokens + at, tl.where(is_usable, token, -1), in_list)
    tl.store(out_scores + at, tl.where(is_usable, tl.minimum(score, 0.0), -float("inf")), in_list)
    tl.store(out_links + at, tl.where(depth + 1 < num_depths, (depth + 1) * (k + 1), -1), in_list)
    tl.store(out_marks + at, tl.where(rank == 0, _FIRST_CHOICE, 0), in_list)
