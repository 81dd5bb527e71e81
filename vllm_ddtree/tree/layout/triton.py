"""The layout in one Triton launch: a warp for each 32 rows of a request climbs to the root."""

import torch
import triton.language as tl

from vllm_ddtree.ops.jit import jit_kernel, power_of_two, require_dense
from vllm_ddtree.tree.structs import DraftTree


def lay_out(
    tree: DraftTree,
    idx_mapping: torch.Tensor,
    query_start_loc: torch.Tensor,
    cu_num_logits: torch.Tensor,
    input_ids: torch.Tensor,
    positions: torch.Tensor,
    ancestors: torch.Tensor,
    parent_rows: torch.Tensor,
) -> None:
    inputs = (tree.tokens, tree.parents, idx_mapping, query_start_loc, cu_num_logits)
    outputs = (input_ids, positions, ancestors, parent_rows)
    require_dense(*inputs, *outputs)
    num_words = ancestors.shape[1]
    _layout_kernel[idx_mapping.shape[0], num_words](
        *inputs, *outputs, tree.budget, BLOCK_WORDS=power_of_two(num_words, 1), num_warps=1
    )


@jit_kernel()
def _layout_kernel(
    tree_tokens: tl.tensor,
    tree_parents: tl.tensor,
    idx_mapping: tl.tensor,
    query_start_loc: tl.tensor,
    cu_num_logits: tl.tensor,
    input_ids: tl.tensor,
    positions: tl.tensor,
    ancestors: tl.tensor,
    parent_rows: tl.tensor,
    budget: tl.tensor,
    BLOCK_WORDS: tl.constexpr,
) -> None:
    req, first, num_words = tl.program_id(0), tl.program_id(1) * 32, tl.num_programs(1)
    slot = tl.load(idx_mapping + req).to(tl.int64)
    root_row = tl.load(query_start_loc + req)
    num_rows = tl.minimum(tl.load(query_start_loc + req + 1) - root_row, budget + 1)
    if (slot < 0) | (first >= num_rows):
        return
    node = first + tl.arange(0, 32)
    word = tl.arange(0, BLOCK_WORDS)[None, :]
    row, is_written = root_row + node, node < num_rows

    if tl.load(cu_num_logits + req + 1) - tl.load(cu_num_logits + req) > 1:
        is_draft = is_written & (node > 0)
        before = slot * budget - 1  # node i is column i - 1
        parent = tl.load(tree_parents + before + node, is_draft, other=0)
        words = tl.where(word == 0, 1, tl.zeros([32, BLOCK_WORDS], tl.int32))
        depth = tl.zeros([32], tl.int32)
        above = tl.where(is_draft, node, 0)
        while tl.max(above) > 0:
            words |= tl.where(word == above[:, None] >> 5, (1 << (above & 31))[:, None], 0)
            depth += (above > 0).to(tl.int32)
            higher = tl.load(tree_parents + before + above, above > 0, other=0)
            above = tl.maximum(tl.minimum(higher, above - 1), 0)  # a bad tree must not hang a GPU
        token = tl.load(tree_tokens + before + node, is_draft, other=0)
        tl.store(input_ids + row, tl.maximum(token, 0), is_draft)
        tl.store(positions + row, tl.load(positions + root_row) + depth, is_draft)
    else:
        parent = node - 1
        own_word = node[:, None] >> 5
        words = tl.where(word == own_word, ~(-2 << (node & 31))[:, None], 0)
        words = tl.where(word < own_word, -1, words)

    tl.store(parent_rows + row, tl.where(node > 0, root_row + parent, -1), is_written)
    at = row[:, None].to(tl.int64) * num_words + word
    tl.store(ancestors + at, words, is_written[:, None] & (word < num_words))
