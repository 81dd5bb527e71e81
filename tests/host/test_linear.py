import pytest
import torch
import torch.nn.functional as F

from vllm_ddtree.host.linear import PackedLinear, pack_linear

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def assert_rounded_once(result, exact):
    tolerance = torch.finfo(result.dtype).eps
    torch.testing.assert_close(result.double(), exact, rtol=tolerance, atol=1e-4)


@pytest.mark.parametrize(
    ("backend", "dtype"), [*(("cpp", dtype) for dtype in DTYPES), ("torch", torch.float32)]
)
@pytest.mark.parametrize(("outputs", "inputs"), [(64, 96), (1, 1), (75, 37)])
def test_products_match_exact_arithmetic(backend, dtype, outputs, inputs):
    weight, bias = randn(outputs, inputs, dtype=dtype), randn(outputs, dtype=dtype)
    linear = pack_linear(weight, bias, backend)
    for rows in (*range(14), 25, 97, 200) if backend == "cpp" else (5,):
        x = randn(rows, inputs + 3, dtype=dtype)[None, :, :inputs]
        assert_rounded_once(linear(x), F.linear(x.double(), weight.double(), bias.double()))


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_gated_layer_applies_silu_and_mul(dtype):
    weight, bias = randn(2 * 41, 50, dtype=dtype) / 8, randn(2 * 41, dtype=dtype)
    x = randn(15, 50, dtype=dtype)
    gate, up = F.linear(x.double(), weight.double(), bias.double()).chunk(2, 1)
    assert_rounded_once(PackedLinear(weight, bias, gated=True)(x), F.silu(gate) * up)


def test_fp32_weights_are_halved_only_if_that_loses_nothing():
    weight, x = randn(40, 70, dtype=torch.bfloat16).float(), randn(9, 70)
    narrow = PackedLinear(weight, None)
    weight[-1, -1] += 2**-12
    wide = PackedLinear(weight, None)
    assert (narrow.panels.dtype, wide.panels.dtype) == (torch.bfloat16, torch.float32)
    assert torch.equal(narrow(x)[:, :-1], wide(x)[:, :-1])
    assert not torch.equal(narrow(x), wide(x))


@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_a_rows_bits_depend_on_neither_the_batch_nor_the_threads(dtype):
    linear, x = PackedLinear(randn(200, 192, dtype=dtype), None), randn(130, 192, dtype=dtype)
    alone, threads = torch.cat([linear(row[None]) for row in x]), torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        assert torch.equal(linear(x), alone)
    finally:
        torch.set_num_threads(threads)


def test_an_input_of_the_wrong_width_is_refused():
    with pytest.raises(ValueError, match="has 5 features, but the layer has 6"):
        PackedLinear(randn(4, 6), None)(randn(1, 5))
