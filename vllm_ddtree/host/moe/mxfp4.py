"""gpt-oss's published experts, unpacked once to bf16, which holds every MXFP4 value exactly."""

import torch
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.mxfp4 import GptOssMxfp4Config, GptOssMxfp4MoEMethod
from vllm.model_executor.layers.quantization.utils.mxfp4_utils import dequantize_mxfp4_e8m0

from vllm_ddtree.host.moe.methods import HostMethod


class HostMxfp4Method(HostMethod, GptOssMxfp4MoEMethod):
    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        self._unpacked = (
            _unpack(layer.w13_weight, layer.w13_weight_scale),
            _unpack(layer.w2_weight, layer.w2_weight_scale),
        )

    def matrices(self, layer: RoutedExperts) -> tuple[torch.Tensor, torch.Tensor]:
        return self._unpacked


def _unpack(packed: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    weights = torch.empty(*packed.shape[:2], 2 * packed.shape[2], dtype=torch.bfloat16)
    for expert, weight in enumerate(weights):  # one at a time, as it is staged in float32
        weight.copy_(dequantize_mxfp4_e8m0(packed[expert], scales[expert], weight.dtype))
    return weights


@register_quantization_config("gpt_oss_mxfp4")
class HostMxfp4Config(GptOssMxfp4Config):
    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float32]

    def _make_moe_method(self, moe: FusedMoEConfig) -> HostMxfp4Method:
        return HostMxfp4Method(moe)
