"""Candidates in two Triton launches, which read the logits once and then a sliver of them again.

The first cuts each row into small groups and finds the best token of each. A row's k best tokens
lie in its k best groups, so the second picks those groups, and then the tokens among them.
"""

import torch
import triton
import triton.language as tl

from vllm_ddtree.ops.jit import jit_kernel, power_of_two, require_dense
from vllm_ddtree.tree.candidates.triton_noise import gumbel
from vllm_ddtree.tree.candidates.triton_select import (
    MAX_TOKEN,
    UNUSABLE_KEY,
    level_of,
    pack,
    store_best,
    store_sorted,
    unpack,
)
from vllm_ddtree.tree.structs import Candidates, Noise

_SCAN_COLUMNS = 4096
# Fixed for a model. Where they are multiples of 16, loads are 16 bytes wide.
_ALIGNED = ("logits", "logits_stride", "vocab_size")
_FLOAT_MAX = tl.constexpr(torch.finfo(torch.float32).max)


def top_candidates(
    logits: torch.Tensor,
    k: int,
    noise: Noise | None,
    token_offset: int,
    token_ids: torch.Tensor | None,
) -> Candidates:
    num_rows, vocab_size = logits.shape
    block_k, columns = power_of_two(k, 16), power_of_two(vocab_size, 64)
    # About as many groups as there are tokens in k groups, as one program must hold either.
    group_size = 1 << max(2, ((columns // block_k).bit_length() - 1) // 2)
    scan_columns = min(columns, _SCAN_COLUMNS)
    num_scans = -(-vocab_size // scan_columns)
    # For each row: the groups' keys, the chosen groups, and the chosen tokens' keys.
    scratch = logits.new_empty(num_rows, columns // group_size + 2 * block_k, dtype=torch.int64)
    log_totals = logits.new_empty(num_rows, columns // scan_columns, dtype=torch.float32)
    out = Candidates.empty(num_rows, k, logits.device)

    noise_tensors: tuple[torch.Tensor | None, ...] = (None,) * 4
    if noise is not None:
        noise_tensors = (noise.seeds, noise.positions, noise.logit_weights, noise.noise_weights)
    require_dense(token_ids, *noise_tensors)
    shared = (logits, logits.stride(0), vocab_size, token_offset, token_ids, *noise_tensors)
    constants = {
        "USE_FP64": noise is not None and noise.use_fp64,
        "IDS_BY_ROW": token_ids is not None and token_ids.ndim == 2,
        "COLUMNS": columns,
        "SCAN_COLUMNS": scan_columns,
        "GROUP_SIZE": group_size,
        "BLOCK_K": block_k,
    }
    _scan_kernel[num_rows, num_scans](*shared, scratch, log_totals, **constants, num_warps=8)
    held = max(columns // group_size, block_k * group_size)
    _select_kernel[num_rows,](
        *shared,
        scratch,
        log_totals,
        out.scores,
        out.tokens,
        out.log_total,
        k,
        **constants,
        num_warps=min(max(held // 512, 4), 16),
    )
    return out


@triton.jit
def _score(
    row: tl.tensor,
    column: tl.tensor,
    mask: tl.tensor,
    row_logits: tl.tensor,
    token_offset: tl.tensor,
    token_ids: tl.tensor,
    seeds: tl.tensor,
    positions: tl.tensor,
    logit_weights: tl.tensor,
    noise_weights: tl.tensor,
    USE_FP64: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    scores = tl.load(row_logits + column, mask, other=0.0).to(tl.float32)
    if token_ids is None:
        tokens = token_offset + column
    else:
        tokens = tl.load(token_ids + column, mask, other=0).to(tl.int32)
    if seeds is not None:
        scores *= tl.load(logit_weights + row)
        weight = tl.load(noise_weights + row)
        if weight != 0:
            draws = gumbel(tl.load(seeds + row), tl.load(positions + row), tokens, USE_FP64)
            scores += weight * draws
    is_number = mask & (scores == scores)
    return tl.where(is_number, tl.minimum(scores, _FLOAT_MAX), -float("inf")), tokens


@triton.jit
def _logsumexp(scores: tl.tensor) -> tl.tensor:
    top = tl.max(scores)
    total = tl.sum(tl.exp(scores - tl.maximum(top, -_FLOAT_MAX)))
    return top + tl.log(tl.maximum(total, 1.0))


@jit_kernel(aligned=_ALIGNED)
def _scan_kernel(
    logits: tl.tensor,
    logits_stride: tl.tensor,
    vocab_size: tl.tensor,
    token_offset: tl.tensor,
    token_ids: tl.tensor,
    seeds: tl.tensor,
    positions: tl.tensor,
    logit_weights: tl.tensor,
    noise_weights: tl.tensor,
    scratch: tl.tensor,
    log_totals: tl.tensor,
    USE_FP64: tl.constexpr,
    IDS_BY_ROW: tl.constexpr,
    COLUMNS: tl.constexpr,
    SCAN_COLUMNS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    row, scan = tl.program_id(0).to(tl.int64), tl.program_id(1)
    if IDS_BY_ROW:
        token_ids += row * vocab_size
    group = scan * (SCAN_COLUMNS // GROUP_SIZE) + tl.arange(0, SCAN_COLUMNS // GROUP_SIZE)
    column = group[:, None] * GROUP_SIZE + tl.arange(0, GROUP_SIZE)[None, :]
    scores, tokens = _score(
        row,
        column,
        column < vocab_size,
        logits + row * logits_stride,
        token_offset,
        token_ids,
        seeds,
        positions,
        logit_weights,
        noise_weights,
        USE_FP64,
    )
    best = tl.max(scores, 1)
    token = tl.min(tl.where(scores == best[:, None], tokens, MAX_TOKEN), 1)
    scratch += row * (COLUMNS // GROUP_SIZE + 2 * BLOCK_K)
    tl.store(scratch + group, pack(level_of(best), token))
    tl.store(log_totals + row * (COLUMNS // SCAN_COLUMNS) + scan, _logsumexp(scores))


@jit_kernel(aligned=_ALIGNED)
def _select_kernel(
    logits: tl.tensor,
    logits_stride: tl.tensor,
    vocab_size: tl.tensor,
    token_offset: tl.tensor,
    token_ids: tl.tensor,
    seeds: tl.tensor,
    positions: tl.tensor,
    logit_weights: tl.tensor,
    noise_weights: tl.tensor,
    scratch: tl.tensor,
    log_totals: tl.tensor,
    out_scores: tl.tensor,
    out_tokens: tl.tensor,
    out_log_total: tl.tensor,
    k: tl.tensor,
    USE_FP64: tl.constexpr,
    IDS_BY_ROW: tl.constexpr,
    COLUMNS: tl.constexpr,
    SCAN_COLUMNS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    if IDS_BY_ROW:
        token_ids += row * vocab_size
    scan = tl.arange(0, COLUMNS // SCAN_COLUMNS)
    log_totals += row * (COLUMNS // SCAN_COLUMNS)
    totals = tl.load(log_totals + scan, scan * SCAN_COLUMNS < vocab_size, other=-float("inf"))
    tl.store(out_log_total + row, _logsumexp(totals))

    group_keys = scratch + row * (COLUMNS // GROUP_SIZE + 2 * BLOCK_K)
    best_groups = group_keys + COLUMNS // GROUP_SIZE
    best_keys = best_groups + BLOCK_K

    group = tl.arange(0, COLUMNS // GROUP_SIZE)
    keys = tl.load(group_keys + group, group * GROUP_SIZE < vocab_size, other=UNUSABLE_KEY)
    group_levels, group_tokens = unpack(keys)
    num_groups = store_best(best_groups, group, group_levels, group_tokens, k)

    entry = tl.arange(0, BLOCK_K * GROUP_SIZE)
    is_chosen = entry // GROUP_SIZE < num_groups
    chosen = tl.load(best_groups + entry // GROUP_SIZE, is_chosen, other=0).to(tl.int32)
    column = chosen * GROUP_SIZE + entry % GROUP_SIZE
    scores, tokens = _score(
        row,
        column,
        is_chosen & (column < vocab_size),
        logits + row * logits_stride,
        token_offset,
        token_ids,
        seeds,
        positions,
        logit_weights,
        noise_weights,
        USE_FP64,
    )
    levels = level_of(scores)
    count = store_best(best_keys, pack(levels, tokens), levels, tokens, k)
    store_sorted(out_scores + row * k, out_tokens + row * k, best_keys, count, k, BLOCK_K)
