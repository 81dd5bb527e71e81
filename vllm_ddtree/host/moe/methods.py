"""vLLM's expert layer on the host, with plain weights or compressed-tensors' packed integers."""

from typing import Any

import torch
from vllm.model_executor.layers.fused_moe import RoutedExperts, SharedExperts
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)
from vllm.model_executor.layers.quantization import QuantizationConfig
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe.compressed_tensors_moe_wna16 import (  # noqa: E501
    CompressedTensorsWNA16MoEMethod,
)
from vllm.model_executor.layers.quantization.online.requantization import (
    skip_checkpoint_backend_selection,
)

from vllm_ddtree.host.backend import host_backend
from vllm_ddtree.host.moe.activations import find_activation
from vllm_ddtree.host.moe.experts import Experts, Projection


def dequantize(packed: torch.Tensor, scales: torch.Tensor, num_bits: int) -> torch.Tensor:
    """Unpack int32 words, lowest bits first. A value is stored plus half of its range."""
    shifts = torch.arange(0, 32, num_bits, dtype=torch.int32, device=packed.device)
    values = ((packed[..., None] >> shifts) & (2**num_bits - 1)) - 2 ** (num_bits - 1)
    groups = values.view(*scales.shape, -1)
    return (groups.to(scales.dtype) * scales[..., None]).flatten(-2)


class HostMethod:
    """Goes ahead of the vLLM method that loads and shards the weights."""

    is_monolithic = False
    supports_eplb = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        with skip_checkpoint_backend_selection():  # it would find no GPU kernel, and raise
            super().__init__(*args, **kwargs)
        self.experts_cls = None  # a placeholder, which vLLM would log as the kernel
        moe: FusedMoEConfig = vars(self)["moe"]
        name = moe.activation.value
        activation = find_activation(name, moe.swiglu_limit, moe.swiglu_alpha, moe.swiglu_beta)
        if activation is None:
            raise NotImplementedError(
                f"the host platform has no experts with the activation {name}; "
                "run this model on a GPU"
            )
        self._activation = activation

    def matrices(self, layer: RoutedExperts) -> tuple[torch.Tensor, torch.Tensor]:
        return layer.w13_weight, layer.w2_weight

    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        """The weights are read as they were loaded."""

    def get_fused_moe_quant_config(self, layer: RoutedExperts) -> None:
        return None

    def apply(
        self,
        layer: RoutedExperts,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        shared_experts: SharedExperts | None,
        shared_experts_input: torch.Tensor | None,
    ) -> torch.Tensor:
        up, down = self.matrices(layer)
        experts = Experts(
            Projection(up, getattr(layer, "w13_bias", None)),
            Projection(down, getattr(layer, "w2_bias", None)),
            self._activation,
            host_backend(),
            layer.apply_router_weight_on_input,
        )
        return experts(x, topk_weights, topk_ids, layer.expert_map)


@UnquantizedFusedMoEMethod.register_oot
class HostPlainMethod(HostMethod, UnquantizedFusedMoEMethod):
    pass


class HostPackedMethod(HostMethod, CompressedTensorsWNA16MoEMethod):
    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        for name in ("w13_weight", "w2_weight"):
            packed, scales = getattr(layer, f"{name}_packed"), getattr(layer, f"{name}_scale")
            experts = [dequantize(p, s, self.num_bits) for p, s in zip(packed, scales, strict=True)]
            setattr(layer, name, torch.stack(experts))


@RoutedExperts.register_oot
class HostRoutedExperts(RoutedExperts):  # compressed-tensors looks for the base name in ours
    def _get_quant_method(
        self, prefix: str, quant_config: QuantizationConfig | None, moe_config: FusedMoEConfig
    ) -> FusedMoEMethodBase:
        with skip_checkpoint_backend_selection():
            method = super()._get_quant_method(prefix, quant_config, moe_config)
        if isinstance(method, HostMethod):
            return method
        packed = isinstance(method, CompressedTensorsWNA16MoEMethod)
        if packed and method.symmetric and method.num_bits in (4, 8):
            return HostPackedMethod(method.weight_quant, method.input_quant, moe_config)
        raise NotImplementedError(
            f"the host platform runs experts that are plain, in gpt-oss's MXFP4, or in "
            f"compressed-tensors' symmetric INT4 or INT8, but {prefix} needs "
            f"{type(method).__name__}; pick an unquantized checkpoint, or run this one on a GPU"
        )
