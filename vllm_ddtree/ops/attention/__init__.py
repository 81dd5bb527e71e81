"""Attention over a paged KV cache, causal or tree-masked, for GQA and MLA."""

import torch

from vllm_ddtree.ops.attention.checks import check_arguments
from vllm_ddtree.ops.attention.inputs import AttentionParams, AttentionShape, PagedBatch
from vllm_ddtree.ops.backend import Backend, implementation

__all__ = ["AttentionParams", "AttentionShape", "PagedBatch", "paged_attention"]


def paged_attention(
    query: torch.Tensor,  # [num_tokens, num_heads, head_size]
    key_cache: torch.Tensor,  # [num_blocks, block_size, num_kv_heads, head_size]
    value_cache: torch.Tensor,  # the same with value_size; for MLA, key_cache[..., :value_size]
    out: torch.Tensor,  # [num_tokens, num_heads, value_size]
    batch: PagedBatch,
    params: AttentionParams,
    *,
    backend: Backend,
    lse: torch.Tensor | None = None,  # [num_heads, num_tokens] float32, base e
    suffix_only: bool = False,
) -> None:
    """Write attention's result to `out`. Only the last dimension of a tensor must be dense.

    With `suffix_only` a row sees the query rows alone, and the caller merges in the prefix.
    """
    check_arguments(backend, query, key_cache, value_cache, out, batch, params, lse)
    implementation(__name__, backend).paged_attention(
        query, key_cache, value_cache, out, batch, params, lse, suffix_only
    )
