import pytest
import torch
import torch.nn.functional as F
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32

pytestmark = pytest.mark.slow  # vLLM's MoE layers take seconds to import


@pytest.fixture(scope="module")
def moe():
    from vllm_ddtree.host import moe

    return moe


@pytest.mark.parametrize("num_bits", [4, 8])
def test_unpacking_inverts_compressed_tensors_packing(moe, num_bits):
    torch.manual_seed(0)
    half = 2 ** (num_bits - 1)
    values = torch.randint(-half, half, (24, 96), dtype=torch.int8)
    scales = torch.rand(24, 3)
    packed = pack_to_int32(values, num_bits)
    assert (packed < 0).any()
    expected = values * scales.repeat_interleave(32, dim=1)
    assert torch.equal(moe.dequantize(packed, scales, num_bits), expected)


@pytest.mark.parametrize("local", [[0, 1, 2, 3, 4, 5], [1, 5], [3]])
def test_tokens_get_their_local_experts_and_padding_gets_none(moe, local):
    torch.manual_seed(0)
    x, gate_up, down = torch.randn(5, 16), torch.randn(6, 16, 16), torch.randn(6, 16, 8)
    ids = torch.tensor([[0, 5], [5, 1], [-1, -1], [2, 0], [1, 4]], dtype=torch.int32)
    weights = torch.rand(5, 2)
    expert_map = torch.tensor([local.index(e) if e in local else -1 for e in range(6)])

    expected = torch.zeros_like(x)
    for row, choice in torch.isin(ids, torch.tensor(local)).nonzero().tolist():
        expert = ids[row, choice]
        gate, up = (gate_up[expert] @ x[row]).chunk(2)
        expected[row] += weights[row, choice] * (down[expert] @ (F.silu(gate) * up))

    expert_map = None if len(local) == 6 else expert_map
    out = moe.run_experts(x, gate_up[local], down[local], weights, ids, expert_map)
    torch.testing.assert_close(out, expected)
