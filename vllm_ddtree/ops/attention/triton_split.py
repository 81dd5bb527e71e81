"""Split-KV in Triton: how a prefix is divided among programs, and how their results merge."""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
# Stands for the largest score of no keys. Unlike -inf, it can be subtracted from itself.
NO_SCORE = tl.constexpr(-1e30)
# A split's length is a multiple of every tile's, and long enough to pay for its partial result.
SPLIT_STEP = tl.constexpr(64)
MIN_SPLIT_LEN = tl.constexpr(256)


@triton.jit
def split_prefix(
    prefix_len: tl.tensor,
    query_len: tl.tensor,
    suffix_only: tl.tensor,
    num_splits: tl.tensor,
    WINDOW: tl.constexpr,
) -> tl.tuple:
    """The first key that any row sees, the length of a split, and how many splits are used."""
    span = tl.where(suffix_only != 0, 0, prefix_len)
    if WINDOW:
        span = tl.minimum(span, WINDOW - 1)
    # Counting the query rows leaves the last split less of the prefix, as it takes those too.
    split_len = tl.cdiv(span + query_len, num_splits * SPLIT_STEP) * SPLIT_STEP
    split_len = tl.maximum(split_len, MIN_SPLIT_LEN)
    return prefix_len - span, split_len, span // split_len + 1


@triton.jit
def store_result(
    out_rows: tl.tensor,
    lse: tl.tensor,
    lse_stride: tl.tensor,
    token: tl.tensor,
    head: tl.tensor,
    column: tl.tensor,
    live: tl.tensor,
    result: tl.tensor,
    log2_total: tl.tensor,
    VALUE_SIZE: tl.constexpr,
) -> None:
    mask = live[:, None] & (column < VALUE_SIZE)[None, :]
    tl.store(out_rows[:, None] + column[None, :], result, mask)
    tl.store(lse + head * lse_stride + token, log2_total / LOG2_E, live & (lse_stride >= 0))


@triton.jit(
    do_not_specialize=["lse_stride", "num_splits", "rows_per_part"],
    do_not_specialize_on_alignment=["lse", "query_start_loc", "seq_lens"],
)
def merge_kernel(
    out: tl.tensor,
    lse: tl.tensor,
    partial_out: tl.tensor,
    partial_lse: tl.tensor,
    query_start_loc: tl.tensor,
    seq_lens: tl.tensor,
    out_token_stride: tl.int64,
    out_head_stride: tl.int64,
    lse_stride: tl.int64,
    num_splits: int,
    rows_per_part: int,
    WINDOW: tl.constexpr,
    GROUP: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    """Merge by log-sum-exp. A request that used one split has its result already."""
    NUM_SLICES: tl.constexpr = (VALUE_SIZE + BLOCK_V - 1) // BLOCK_V
    kv_head, req = tl.program_id(1).to(tl.int64), tl.program_id(2).to(tl.int64)
    first_token = tl.load(query_start_loc + req)
    query_len = tl.load(query_start_loc + req + 1) - first_token
    prefix_len = tl.load(seq_lens + req) - query_len
    _, _, num_used = split_prefix(prefix_len, query_len, 0, num_splits, WINDOW)
    first_row = tl.program_id(0) // NUM_SLICES * BLOCK_ROWS
    if (first_row >= query_len * GROUP) | (prefix_len < 0) | (num_used == 1):
        return

    row = first_row + tl.arange(0, BLOCK_ROWS)
    live = row < query_len * GROUP
    column = tl.program_id(0) % NUM_SLICES * BLOCK_V + tl.arange(0, BLOCK_V)
    first_part = (req * tl.num_programs(1) + kv_head) * num_splits
    top = tl.full([BLOCK_ROWS], NO_SCORE, tl.float32)
    total = tl.zeros([BLOCK_ROWS], tl.float32)
    acc = tl.zeros([BLOCK_ROWS, BLOCK_V], tl.float32)
    for first in range(0, num_used, BLOCK_SPLITS):
        split = first + tl.arange(0, BLOCK_SPLITS)
        index = (first_part + split[:, None]) * rows_per_part + row[None, :]
        used = (split < num_used)[:, None] & live[None, :]
        scores = tl.load(partial_lse + index, used, other=NO_SCORE)
        parts = tl.load(
            partial_out + index[:, :, None] * VALUE_SIZE + column[None, None, :],
            used[:, :, None] & (column < VALUE_SIZE)[None, None, :],
            other=0.0,
        )
        new_top = tl.maximum(top, tl.max(scores, 0))
        weights, decay = tl.exp2(scores - new_top[None, :]), tl.exp2(top - new_top)
        acc = acc * decay[:, None] + tl.sum(parts * weights[:, :, None], 0)
        total = total * decay + tl.sum(weights, 0)
        top = new_top

    token, head = (first_token + row // GROUP).to(tl.int64), kv_head * GROUP + row % GROUP
    out_rows = out + token * out_token_stride + head * out_head_stride
    acc, top = acc / total[:, None], top + tl.log2(total)
    store_result(out_rows, lse, lse_stride, token, head, column, live, acc, top, VALUE_SIZE)
