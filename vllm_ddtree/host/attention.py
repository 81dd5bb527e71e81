"""The host platform's attention back end, over `ops.attention.paged_attention`."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from vllm.config import VllmConfig
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionImpl,
    AttentionLayer,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
)
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayout

from vllm_ddtree.host.backend import host_backend
from vllm_ddtree.ops.attention import AttentionParams, PagedBatch, paged_attention
from vllm_ddtree.ops.attention.cpp import pack_caches
from vllm_ddtree.ops.attention.layer import LayerAttention
from vllm_ddtree.ops.native import kernel, pack

FP8_DTYPES = {
    "fp8": torch.float8_e4m3fn,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}


@dataclass
class HostAttentionMetadata:
    batch: PagedBatch
    num_actual_tokens: int
    slot_mapping: torch.Tensor
    causal: bool
    # By request, the first and last positions of images whose rows see each other both ways.
    # Gemma 4 clears it, under this name, for its global layers.
    mm_prefix_range: dict[int, list[tuple[int, int]]] | None


class HostAttentionMetadataBuilder(AttentionMetadataBuilder[HostAttentionMetadata]):
    def __init__(
        self,
        kv_cache_spec: AttentionSpec,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> HostAttentionMetadata:
        common = common_attn_metadata
        if not isinstance(common.causal, bool):
            raise NotImplementedError("the host platform cannot mix causal and other requests")
        batch = PagedBatch(
            common.block_table_tensor,
            common.query_start_loc[: common.num_reqs + 1],
            common.seq_lens[: common.num_reqs],
            common.max_query_len,
            causal=common.causal,
        )
        return HostAttentionMetadata(
            batch,
            common.num_actual_tokens,
            common.slot_mapping,
            common.causal,
            common.mm_req_doc_ranges,
        )


class HostAttentionImpl(AttentionImpl[HostAttentionMetadata]):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: torch.Tensor | None = None,
    ) -> None:
        if alibi_slopes is not None:
            raise NotImplementedError(
                'the host attention back end has no ALiBi; set attention_backend="TRITON_ATTN"'
            )
        self.num_heads = num_heads
        self.head_size = head_size
        self.scale = float(scale)
        self.num_kv_heads = num_kv_heads
        self.alibi_slopes = None
        self.window = sliding_window
        self.sliding_window = (sliding_window - 1, 0) if sliding_window else (-1, -1)
        self.kv_cache_dtype = kv_cache_dtype
        self.logits_soft_cap = logits_soft_cap
        self.attn_type = attn_type
        self.kv_sharing_target_layer_name = kv_sharing_target_layer_name
        self.sinks = sinks
        self.ops_backend = host_backend()
        self._kv_cache: torch.Tensor | None = None

    def forward(
        self,
        layer: AttentionLayer,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: HostAttentionMetadata | None,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if attn_metadata is None:
            return output.zero_()
        if kv_cache is not self._kv_cache:
            self._bind_cache(layer, kv_cache)
        self._attention(query, output, attn_metadata.batch)
        if images := attn_metadata.mm_prefix_range:
            caches = self._key_cache, self._value_cache
            for rows, batch, window in _image_pieces(attn_metadata.batch, images, self.window):
                params = replace(self._constants, sliding_window=window)
                paged_attention(
                    query[rows], *caches, output[rows], batch, params, backend=self.ops_backend
                )
        return output

    def do_kv_cache_update(
        self,
        layer: AttentionLayer,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
    ) -> None:
        if kv_cache is not self._kv_cache:
            if kv_cache.numel() == 0:
                return
            self._bind_cache(layer, kv_cache)
        if self.ops_backend == "cpp" and key.dtype == kv_cache.dtype:
            new = _pack_entries(key, value, slot_mapping)
            if new:
                kernel("attention", "write_kv")(self._packed_caches + new)
                return
        write_cache(key, self._key_cache, slot_mapping, self._constants.k_scale)
        write_cache(value, self._value_cache, slot_mapping, self._constants.v_scale)

    def _bind_cache(self, layer: AttentionLayer, kv_cache: torch.Tensor) -> None:
        """Views cost more than a small kernel, so make them once."""
        self._kv_cache = kv_cache  # [num_blocks, num_kv_heads, block_size, K then V]
        fp8 = FP8_DTYPES.get(self.kv_cache_dtype)
        entries = (kv_cache.view(fp8) if fp8 else kv_cache).transpose(1, 2)
        self._key_cache = entries[..., : self.head_size]
        self._value_cache = entries[..., self.head_size :]
        self._packed_caches = pack_caches(self._key_cache, self._value_cache)
        self._constants = AttentionParams(
            self.scale,
            self.window,
            self.logits_soft_cap or None,
            self.sinks,
            layer._k_scale if fp8 else None,
            layer._v_scale if fp8 else None,
        )
        self._attention = LayerAttention(
            self._key_cache, self._value_cache, self._constants, self.ops_backend
        )


def _image_pieces(
    batch: PagedBatch, images: dict[int, list[tuple[int, int]]], window: int | None
) -> Iterator[tuple[slice, PagedBatch, int | None]]:
    """The rows that look ahead, each run of them as a request that ends where its image does.

    An image's window bounds only the past, and the op's bounds both sides. So a row that is over a
    window from the end goes alone, as if it stood at the end with a window longer by as much.
    """
    for req, ranges in images.items():
        if not ranges:
            continue
        first_row, end_row = batch.query_start_loc[req : req + 2].tolist()
        seq_len = int(batch.seq_lens[req])
        to_row = end_row - seq_len
        for first, last in ranges:
            begin, end = max(first, first_row - to_row), min(last + 1, seq_len)
            while begin < end - 1:
                count, reach = end - begin, window
                if window and count > window:
                    count, reach = 1, window + count - 1
                starts, lens = (torch.tensor(x, dtype=torch.int32) for x in ([0, count], [end]))
                piece = PagedBatch(batch.block_table[req:], starts, lens, count, causal=False)
                yield slice(to_row + begin, to_row + begin + count), piece, reach
                begin += count


_last_entries: tuple[Any, ...] = (None,) * 4


def _pack_entries(key: torch.Tensor, value: torch.Tensor, slots: torch.Tensor) -> bytes:
    """Empty if the C++ write cannot take them. Fused blocks all pass the same three tensors."""
    global _last_entries
    last_key, last_value, last_slots, packed = _last_entries
    if key is not last_key or value is not last_value or slots is not last_slots:
        packed = b""
        if key.stride(2) == value.stride(2) == 1 and key.dtype == value.dtype:
            count = min(key.shape[0], slots.shape[0])
            packed = pack(key, *key.stride()[:2], value, *value.stride()[:2], slots, count)
        _last_entries = key, value, slots, packed
    return packed


def write_cache(
    entries: torch.Tensor,  # [num_tokens, num_heads, size]
    cache: torch.Tensor,  # [num_blocks, block_size, num_heads, size]
    slot_mapping: torch.Tensor,  # [at most num_tokens] int64; a negative slot is skipped
    scale: torch.Tensor | None,  # for an fp8 cache
) -> None:
    rows = (slot_mapping[: len(entries)] >= 0).nonzero()[:, 0]
    slots, entries = slot_mapping[rows], entries[rows]
    if scale is not None:
        limit = torch.finfo(cache.dtype).max
        entries = (entries.float() / scale).clamp(-limit, limit)
    cache[slots // cache.shape[1], slots % cache.shape[1]] = entries.to(cache.dtype)


class HostAttentionBackend(AttentionBackend):
    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16, torch.float32]
    supported_kv_cache_dtypes: ClassVar = ["auto", "float16", "bfloat16", *FP8_DTYPES]
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"  # vLLM looks the name up in its own enum

    @staticmethod
    def get_impl_cls() -> type[HostAttentionImpl]:
        return HostAttentionImpl

    @staticmethod
    def get_builder_cls() -> type[HostAttentionMetadataBuilder]:
        return HostAttentionMetadataBuilder

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        """Any, but the kernel reads one head at a time, which streams best if it is contiguous."""
        return tuple(dict.fromkeys([KVCacheLayout.LBHNC, *KVCacheLayout]))

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return True

    @classmethod
    def supports_mm_prefix(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True
