from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32

pytestmark = pytest.mark.slow  # vLLM's MoE layers take seconds to import

# Neither the hidden size nor the width fills its last vector or tile.
EXPERTS, HIDDEN, WIDTH, TOP_K = 6, 83, 37, 2


@pytest.fixture(scope="module")
def moe():
    from vllm_ddtree.host.moe import activations, experts, methods, routing

    torch.manual_seed(0)
    return SimpleNamespace(
        **vars(experts), find=activations.find_activation, methods=methods, routing=routing
    )


@pytest.mark.parametrize("num_bits", [4, 8])
def test_unpacking_inverts_compressed_tensors_packing(moe, num_bits):
    half = 2 ** (num_bits - 1)
    values = torch.randint(-half, half, (24, 96), dtype=torch.int8)
    scales = torch.rand(24, 3)
    packed = pack_to_int32(values, num_bits)
    assert (packed < 0).any()
    expected = values * scales.repeat_interleave(32, dim=1)
    assert torch.equal(moe.methods.dequantize(packed, scales, num_bits), expected)


def random_layer(num_tokens, dtype=torch.float32, weight_dtype=None):
    """The input and its routes, of which token 2 is padding; then up, down and their biases."""
    torch.manual_seed(num_tokens)
    weights, ids = torch.rand(num_tokens, EXPERTS).topk(TOP_K)
    ids[2:3] = -1
    shapes = (2 * WIDTH, HIDDEN), (2 * WIDTH,), (HIDDEN, WIDTH), (HIDDEN,)
    tensors = [(torch.randn(EXPERTS, *shape) / 8).to(weight_dtype or dtype) for shape in shapes]
    return (torch.randn(num_tokens, HIDDEN).to(dtype), weights, ids.int()), tensors


def by_definition(routes, tensors, local=range(EXPERTS), weighs_input=False):
    x, weights, ids = routes
    up, up_bias, down, down_bias = (tensor.double() for tensor in tensors)
    out = torch.zeros(x.shape, dtype=torch.float64)
    for row, choice in torch.isin(ids, torch.tensor(local)).nonzero().tolist():
        expert, weight = ids[row, choice], weights[row, choice].double()
        before, after = (weight, 1) if weighs_input else (1, weight)
        gate, value = (up[expert] @ (before * x[row].double()) + up_bias[expert]).chunk(2)
        out[row] += after * (down[expert] @ (F.silu(gate) * value) + down_bias[expert])
    return out


def build(moe, tensors, backend="cpp", **options):
    up, down = moe.Projection(*tensors[:2]), moe.Projection(*tensors[2:])
    return moe.Experts(up, down, moe.find("silu"), backend, **options)


@pytest.mark.parametrize("backend", ["cpp", "torch"])
@pytest.mark.parametrize("weighs_input", [False, True])
@pytest.mark.parametrize("local", [[0, 1, 2, 3, 4, 5], [1, 5], [3]])
def test_tokens_get_their_local_experts_and_padding_gets_none(moe, local, weighs_input, backend):
    expert_map = torch.tensor([local.index(e) if e in local else -1 for e in range(EXPERTS)])
    expert_map = None if len(local) == EXPERTS else expert_map.int()
    for num_tokens in (0, 1, 5, 29):
        routes, tensors = random_layer(num_tokens)
        experts = build(moe, [t[local] for t in tensors], backend, weighs_input=weighs_input)
        expected = by_definition(routes, tensors, local, weighs_input)
        torch.testing.assert_close(experts(*routes, expert_map), expected.float())


@pytest.mark.parametrize("backend", ["cpp", "torch"])
def test_bf16_weights_in_an_fp32_model_lose_nothing(moe, backend):
    routes, narrow = random_layer(29, torch.float32, torch.bfloat16)
    wide = [tensor.float() for tensor in narrow]
    assert torch.equal(*(build(moe, tensors, backend)(*routes, None) for tensors in (narrow, wide)))


@pytest.mark.parametrize("backend", ["cpp", "torch"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrow_types_lose_only_their_rounding(moe, dtype, backend):
    routes, tensors = random_layer(29, dtype)
    out, expected = build(moe, tensors, backend)(*routes, None), by_definition(routes, tensors)
    assert out.dtype == dtype
    tolerance = 4 * torch.finfo(dtype).eps * expected.abs().max()
    torch.testing.assert_close(out.double(), expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_tokens_products_depend_on_neither_the_batch_nor_the_threads(moe, dtype):
    routes, tensors = random_layer(1100, dtype)  # more than one chunk
    up, down = moe.Projection(*tensors[:2]), moe.Projection(*tensors[2:])
    experts = moe.Experts(up, down, lambda x: x[:, :WIDTH], "cpp")
    rows = [0, 1, 3, 1023, 1024, 1099]
    alone = torch.cat([experts(*(part[[row]] for part in routes), None) for row in rows])
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        assert torch.equal(experts(*routes, None)[rows], alone)
    finally:
        torch.set_num_threads(threads)


def test_a_wrong_width_or_an_unknown_expert_is_refused(moe):
    (x, weights, ids), tensors = random_layer(2)
    with pytest.raises(ValueError, match=f"has 5 features, but the experts have {HIDDEN}"):
        build(moe, tensors)(x[:, :5], weights, ids, None)
    with pytest.raises(ValueError, match=f"chose expert {EXPERTS}, but this rank has {EXPERTS}"):
        build(moe, tensors)(x, weights, torch.full_like(ids, EXPERTS), None)


@pytest.mark.parametrize(
    ("name", "settings", "layer", "arguments"),
    [
        ("silu", (), "SiluAndMul", ()),
        ("silu", (3.0, 2.0, 1.0), "SiluAndMulWithClamp", (3.0,)),
        ("gelu", (), "GeluAndMul", ()),
        ("gelu_tanh", (), "GeluAndMul", ("tanh",)),
        ("swigluoai", (), "SwigluOAIAndMul", ()),
        ("swigluoai_uninterleave", (3.0, 2.0, 1.0), "SiluAndMulWithClamp", (3.0, 2.0, 1.0)),
        ("swiglustep", (), "SwigluStepAndMul", ()),
        ("swiglustep", (3.0,), "SwigluStepAndMul", (3.0,)),
        ("relu2_no_mul", (), "ReLUSquaredActivation", ()),
    ],
)
def test_activations_are_vllms(moe, name, settings, layer, arguments):
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.model_executor.layers import activation

    with set_current_vllm_config(VllmConfig()):
        stock = getattr(activation, layer)(*arguments)
    x = 5 * torch.randn(9, 64)
    torch.testing.assert_close(moe.find(name, *settings)(x), stock.forward_native(x))


def test_an_unknown_activation_is_refused_as_the_layer_is_built(moe):
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.model_executor.layers.fused_moe.activation import MoEActivation

    settings = dict.fromkeys(("swiglu_limit", "swiglu_alpha", "swiglu_beta"))
    config = SimpleNamespace(activation=MoEActivation.SITU, **settings)
    refused = pytest.raises(NotImplementedError, match="no experts with the activation situ")
    with set_current_vllm_config(VllmConfig()), refused:
        moe.methods.HostPlainMethod(config)


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize("biased", [False, True])
def test_vllms_routers_agree_with_its_grouped_one_over_one_group(moe, scoring, renormalize, biased):
    from vllm.model_executor.layers.fused_moe.router.fused_topk_bias_router import fused_topk_bias
    from vllm.model_executor.layers.fused_moe.router.fused_topk_router import fused_topk
    from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import grouped_topk

    logits = torch.randn(20, 16)
    bias, scale = (torch.randn(16) / 4, 2.5) if biased else (None, 1.0)
    if biased:
        found = fused_topk_bias(
            logits, logits, scoring, bias, 3, renormalize, routed_scaling_factor=scale
        )
    else:
        found = fused_topk(logits, logits, 3, renormalize, scoring_func=scoring)[:2]
    with torch.compiler.set_stance("force_eager"):
        expected = grouped_topk(logits, logits, 3, renormalize, 1, 1, scoring, scale, bias)
    dense = [torch.zeros(20, 16).scatter(1, ids.long(), w) for w, ids in (found, expected)]
    torch.testing.assert_close(*dense)


@pytest.mark.parametrize("router", ["topk_softmax", "topk_sigmoid"])
def test_a_padding_row_chooses_no_expert(moe, router):
    weights, ids = torch.empty(2, 3), torch.empty(2, 3, dtype=torch.int32)
    logits = torch.tensor([[torch.nan] * 4, [1.0, 4.0, 2.0, 3.0]])
    is_padding = torch.tensor([True, False])
    getattr(moe.routing, router)(weights, ids, None, logits, True, is_padding=is_padding)
    assert ids.tolist() == [[-1, -1, -1], [1, 3, 2]]
    torch.testing.assert_close(weights.sum(1), torch.tensor([0.0, 1.0]))
