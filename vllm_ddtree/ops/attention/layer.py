"""`paged_attention` for one layer, with its constant arguments prepared once."""

from typing import Any, ClassVar

import torch

from vllm_ddtree.ops import native
from vllm_ddtree.ops.attention import AttentionParams, PagedBatch, cpp, paged_attention
from vllm_ddtree.ops.attention.checks import check_arguments
from vllm_ddtree.ops.backend import Backend


class LayerAttention:
    """On a CPU, checking and packing the arguments costs as much as a short context's attention.

    So consecutive layers that are given the very same `query`, `out` and `batch` share that work.
    A batch's fields must not be reassigned between them.
    """

    _last: ClassVar[tuple[Any, ...]] = (None,) * 5

    def __init__(
        self,
        key_cache: torch.Tensor,
        value_cache: torch.Tensor,
        params: AttentionParams,
        backend: Backend,
    ) -> None:
        self.key_cache, self.value_cache = key_cache, value_cache
        self.params, self.backend = params, backend
        self._kind = key_cache.shape, value_cache.shape, key_cache.dtype
        self._struct = b""

    def __call__(self, query: torch.Tensor, out: torch.Tensor, batch: PagedBatch) -> None:
        last_query, last_out, last_batch, kind, step = LayerAttention._last
        same = query is last_query and out is last_out and batch is last_batch
        if not (same and self._struct and kind == self._kind):
            arguments = query, self.key_cache, self.value_cache, out, batch, self.params
            if self.backend != "cpp":
                paged_attention(*arguments, backend=self.backend)
                return
            check_arguments("cpp", *arguments, None)
            self._struct = cpp.pack_layer(self.key_cache, self.value_cache, self.params)
            step = cpp.pack_step(query, out, batch, None, False)
            LayerAttention._last = query, out, batch, self._kind, step
        native.kernel("attention", "paged_attention")(self._struct + step)
