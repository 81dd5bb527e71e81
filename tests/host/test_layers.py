"""Norms, rotary embeddings, activations and the KV write, against vLLM's torch forms."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

pytestmark = pytest.mark.slow  # vLLM's layers take seconds to import

on_dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])


@pytest.fixture(params=["cpp", "torch"])
def ops(request, monkeypatch):
    from vllm_ddtree.host import custom_ops

    monkeypatch.setattr(custom_ops, "host_backend", lambda: request.param)
    torch.manual_seed(0)
    return custom_ops


def assert_close(result, expected):
    tolerance = 4 * torch.finfo(result.dtype).eps
    torch.testing.assert_close(result.float(), expected, rtol=tolerance, atol=tolerance)


@on_dtypes
@pytest.mark.parametrize("weight_shape", [(37,), (2, 37)])
def test_rms_norm(ops, dtype, weight_shape):
    x, weight = torch.randn(2, 5, 3, 40).to(dtype)[..., :37], torch.randn(weight_shape).to(dtype)
    out = x.new_empty(x.shape)
    ops.rms_norm(out, x, weight, 0.1)
    assert_close(out, F.rms_norm(x.float(), [37], eps=0.1) * weight.view(-1, 1, 1, 37))


@on_dtypes
@pytest.mark.parametrize("is_neox", [True, False])
def test_partial_rotary_embedding(ops, dtype, is_neox):
    from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding

    positions, table = torch.tensor([7, 0, 3]), torch.rand(8, 36).to(dtype)
    query, key = torch.randn(3, 4 * 48).to(dtype), torch.randn(3, 2 * 48).to(dtype)
    expected = RotaryEmbedding.forward_static(
        positions, query.float(), key.float(), 48, 36, table.float(), is_neox
    )
    ops.rotary_embedding(positions, query, key, 48, table, is_neox)
    assert_close(torch.cat([query, key], 1), torch.cat(expected, 1))


@on_dtypes
def test_silu_and_mul(dtype):
    from vllm_ddtree.host.custom_ops import silu_and_mul

    gate = torch.tensor([[-3e4, -100, -20, -1e-6, 0, 0.3, 5, 100, 3e4] * 3]).to(dtype)
    up = torch.linspace(-1, 1, 27)[None].to(dtype)
    assert_close(silu_and_mul(torch.cat([gate, up], 1)), F.silu(gate.float()) * up)


@pytest.mark.parametrize("cache_dtype", ["auto", "fp8", "fp8_e5m2"])
def test_the_kv_write_skips_padding_and_scales_fp8(cache_dtype):
    from vllm_ddtree.host.attention import FP8_DTYPES, HostAttentionImpl

    torch.manual_seed(0)
    stored = FP8_DTYPES.get(cache_dtype, torch.bfloat16)
    scales = (0.5, 2.0) if cache_dtype != "auto" else (1.0, 1.0)
    layer = SimpleNamespace(_k_scale=torch.tensor(scales[0]), _v_scale=torch.tensor(scales[1]))
    cache = torch.zeros(4, 2, 3, 20, dtype=stored)  # blocks, heads, slots, K then V
    key, value = torch.randn(4, 2, 20).bfloat16().split(10, -1)
    impl = HostAttentionImpl(4, 10, 1.0, 2, kv_cache_dtype=cache_dtype)
    given = cache if cache_dtype == "auto" else cache.view(torch.uint8)
    impl.do_kv_cache_update(layer, key, value, given, torch.tensor([7, -1, 3]))
    expected = torch.zeros(cache.shape)
    entries = torch.cat([key / scales[0], value / scales[1]], -1).to(stored).float()
    expected[2, :, 1], expected[1, :, 0] = entries[0], entries[2]
    assert torch.equal(cache.float(), expected)
