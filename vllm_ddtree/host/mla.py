"""The host platform's back end for multi-head latent attention."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch.nn.attention.bias import causal_lower_right
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonBackend,
    MLACommonDecodeMetadata,
    MLACommonImpl,
    MLACommonMetadata,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.v1.attention.backend import AttentionLayer

from vllm_ddtree.host.attention import FP8_DTYPES, write_cache
from vllm_ddtree.host.backend import host_backend
from vllm_ddtree.ops.attention import AttentionParams, PagedBatch, paged_attention


@dataclass
class HostMLADecodeMetadata(MLACommonDecodeMetadata):
    batch: PagedBatch


class HostMLAMetadataBuilder(MLACommonMetadataBuilder[MLACommonMetadata]):
    query_len_support: ClassVar = QueryLenSupport.VARLEN
    supports_non_causal_multi_token_decode: ClassVar = True

    def _build_decode(
        self,
        block_table_tensor: torch.Tensor,
        seq_lens_device: torch.Tensor,
        max_seq_len: int,
        query_start_loc_cpu: torch.Tensor,
        query_start_loc_device: torch.Tensor,
        num_decode_tokens: int,
        max_query_len: int,
        dcp_tot_seq_lens_device: torch.Tensor | None,
    ) -> HostMLADecodeMetadata:
        batch = PagedBatch(
            block_table_tensor, query_start_loc_device, seq_lens_device, max_query_len
        )
        return HostMLADecodeMetadata(
            block_table=block_table_tensor,
            seq_lens=seq_lens_device,
            dcp_tot_seq_lens=dcp_tot_seq_lens_device,
            batch=batch,
        )


class HostMLAImpl(MLACommonImpl[MLACommonMetadata]):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.supports_quant_query_input = False
        self.ops_backend = host_backend()
        self._fp8 = FP8_DTYPES.get(self.kv_cache_dtype)

    def do_kv_cache_update(
        self,
        kv_c_normed: torch.Tensor,
        k_pe: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
        kv_cache_dtype: str,
        k_scale: torch.Tensor,
        skip_scale: bool = False,
    ) -> None:
        if kv_cache.numel():
            entries = torch.cat((kv_c_normed.unsqueeze(1), k_pe), dim=-1)
            scale = k_scale if self._fp8 else None
            write_cache(entries, self._pages(kv_cache), slot_mapping.flatten(), scale)

    def forward_mqa(
        self,
        q: torch.Tensor | tuple[torch.Tensor, torch.Tensor],
        kv_c_and_k_pe_cache: torch.Tensor,
        attn_metadata: MLACommonMetadata,
        layer: AttentionLayer,
    ) -> tuple[torch.Tensor, None]:
        """Decode rows attend to the latents; the layer absorbs both up-projections."""
        query = torch.cat(q, dim=-1) if isinstance(q, tuple) else q
        keys = self._pages(kv_c_and_k_pe_cache)
        out = query.new_zeros(*query.shape[:2], self.kv_lora_rank)
        scale = layer._k_scale if self._fp8 else None
        batch = attn_metadata.decode.batch
        paged_attention(
            query,
            keys,
            keys[..., : self.kv_lora_rank],
            out,
            batch if attn_metadata.causal else replace(batch, causal=False),
            AttentionParams(self.scale, k_scale=scale, v_scale=scale),
            backend=self.ops_backend,
        )
        return out, None

    def forward_mha(
        self,
        q: torch.Tensor,
        kv_c_normed: torch.Tensor,
        k_pe: torch.Tensor,
        kv_c_and_k_pe_cache: torch.Tensor,
        attn_metadata: MLACommonMetadata,
        k_scale: torch.Tensor,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
    ) -> None:
        """Prefill rows attend to expanded keys. Their own latents are in the cache already."""
        prefill = attn_metadata.prefill
        pages = self._pages(kv_c_and_k_pe_cache)
        starts = prefill.query_start_loc.tolist()
        context = prefill.chunked_context
        for request, blocks in enumerate(prefill.block_table):
            rows = slice(starts[request], starts[request + 1])
            num_rows = rows.stop - rows.start
            if num_rows == 0:
                continue
            length = num_rows + (context.context_lens_list[request] if context else 0)
            entries = pages[blocks[: -(-length // pages.shape[1])]].flatten(0, 1)[:length]
            if self._fp8:
                entries = entries.float() * k_scale
            output[rows] = self._attend_expanded(q[rows], entries.to(q.dtype)).flatten(1)

    def _attend_expanded(
        self,
        query: torch.Tensor,  # [num_rows, num_heads, nope + rope], a request's last rows
        entries: torch.Tensor,  # [length, 1, latent + rope]
    ) -> torch.Tensor:
        latents, rotary = entries.split((self.kv_lora_rank, self.qk_rope_head_dim), dim=-1)
        expanded = self.kv_b_proj(latents[:, 0].contiguous())[0].unflatten(1, (self.num_heads, -1))
        keys = torch.cat(
            (expanded[..., : self.qk_nope_head_dim], rotary.expand(-1, self.num_heads, -1)), dim=-1
        )
        values = expanded[..., self.qk_nope_head_dim :]
        # torch's fused kernel wants one head size; without it, all scores are held at once.
        size = max(self.qk_head_dim, self.v_head_dim)
        q, k, v = (
            F.pad(x, (0, size - x.shape[2])).transpose(0, 1)[None] for x in (query, keys, values)
        )
        out = F.scaled_dot_product_attention(
            q,
            k,
            v,
            attn_mask=causal_lower_right(len(query), len(keys)),
            scale=self.scale,
        )
        return out[0, ..., : self.v_head_dim].transpose(0, 1)

    def _pages(self, kv_cache: torch.Tensor) -> torch.Tensor:
        """The cache as [num_blocks, block_size, 1, latent + rope]."""
        return (kv_cache.view(self._fp8) if self._fp8 else kv_cache).unsqueeze(2)


class HostMLABackend(MLACommonBackend):
    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16, torch.float32]
    supported_kv_cache_dtypes: ClassVar = ["auto", "float16", "bfloat16", "fp8", "fp8_e4m3"]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"  # vLLM looks the name up in its own enum

    @staticmethod
    def get_impl_cls() -> type[HostMLAImpl]:
        return HostMLAImpl

    @staticmethod
    def get_builder_cls() -> type[HostMLAMetadataBuilder]:
        return HostMLAMetadataBuilder

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True
