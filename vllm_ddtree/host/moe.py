"""Routed experts on the host platform, plain or in compressed-tensors' packed integers.

Importing this module puts them under vLLM's MoE layer, which still does the routing, the shared
expert, the loading and the communication.
"""

from typing import Any

import torch
import torch.nn.functional as F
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


def run_experts(
    x: torch.Tensor,  # [num_tokens, hidden]
    gate_up: torch.Tensor,  # [num_local_experts, 2 * width, hidden]
    down: torch.Tensor,  # [num_local_experts, hidden, width]
    topk_weights: torch.Tensor,  # [num_tokens, k] float32
    topk_ids: torch.Tensor,  # [num_tokens, k]; -1 in a padding row
    expert_map: torch.Tensor | None,  # [num_experts]: the local index, or -1 on another rank
) -> torch.Tensor:
    """The weighted sum of each token's local experts. Each expert is read once."""
    ids = topk_ids.flatten().long()
    if expert_map is not None:
        ids = torch.where(ids >= 0, expert_map[ids], -1)
    num_dropped, *counts = torch.bincount(ids + 1, minlength=len(down) + 1).tolist()
    choices = ids.argsort(stable=True)[num_dropped:]
    rows = choices // topk_ids.shape[1]

    results = x.new_empty(len(rows), x.shape[1])
    groups = zip(x[rows].split(counts), results.split(counts), strict=True)
    for expert, (inputs, result) in enumerate(groups):
        if counts[expert]:
            gate, up = F.linear(inputs, gate_up[expert]).chunk(2, dim=1)
            torch.mm(F.silu(gate) * up, down[expert].T, out=result)
    weighted = results.float() * topk_weights.flatten()[choices, None]
    return torch.zeros_like(x, dtype=torch.float32).index_add_(0, rows, weighted).to(x.dtype)


def dequantize(packed: torch.Tensor, scales: torch.Tensor, num_bits: int) -> torch.Tensor:
    """Unpack int32 words, lowest bits first. A value is stored plus half of its range."""
    shifts = torch.arange(0, 32, num_bits, dtype=torch.int32, device=packed.device)
    values = ((packed[..., None] >> shifts) & (2**num_bits - 1)) - 2 ** (num_bits - 1)
    groups = values.view(*scales.shape, -1)
    return (groups.to(scales.dtype) * scales[..., None]).flatten(-2)


class _HostMethod:
    is_monolithic = False
    supports_eplb = False

    def apply(
        self,
        layer: RoutedExperts,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        shared_experts: SharedExperts | None,
        shared_experts_input: torch.Tensor | None,
    ) -> torch.Tensor:
        return run_experts(
            x, layer.w13_weight, layer.w2_weight, topk_weights, topk_ids, layer.expert_map
        )


@UnquantizedFusedMoEMethod.register_oot
class HostPlainMethod(_HostMethod, UnquantizedFusedMoEMethod):
    pass


class HostPackedMethod(_HostMethod, CompressedTensorsWNA16MoEMethod):
    """vLLM loads and shards the packed tensors, and we unpack them once."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.experts_cls = None  # a placeholder, which vLLM would log as the kernel

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        for name in ("w13_weight", "w2_weight"):
            packed, scales = getattr(layer, f"{name}_packed"), getattr(layer, f"{name}_scale")
            experts = [dequantize(p, s, self.num_bits) for p, s in zip(packed, scales, strict=True)]
            setattr(layer, name, torch.stack(experts))

    def get_fused_moe_quant_config(self, layer: torch.nn.Module) -> None:
        return None


@RoutedExperts.register_oot
class HostRoutedExperts(RoutedExperts):  # compressed-tensors looks for the base name in ours
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if (
            self.activation.value != "silu"
            or self.moe_config.has_bias
            or self.swiglu_limit is not None
            or self.apply_router_weight_on_input
        ):
            raise NotImplementedError(
                f"the host platform runs only SwiGLU experts with no bias, clamp or input "
                f"weighting, and {self.layer_name} is not one; run this model on a GPU"
            )

    def _get_quant_method(
        self, prefix: str, quant_config: QuantizationConfig | None, moe_config: FusedMoEConfig
    ) -> FusedMoEMethodBase:
        with skip_checkpoint_backend_selection():  # it would find no GPU kernel, and raise
            method = super()._get_quant_method(prefix, quant_config, moe_config)
            packed = isinstance(method, CompressedTensorsWNA16MoEMethod)
            if packed and method.symmetric and method.num_bits in (4, 8):
                return HostPackedMethod(method.weight_quant, method.input_quant, moe_config)
        if isinstance(method, UnquantizedFusedMoEMethod):
            return HostPlainMethod(moe_config)
        raise NotImplementedError(
            f"the host platform runs plain experts and compressed-tensors' symmetric INT4 or INT8, "
            f"but {prefix} needs {type(method).__name__}; run this checkpoint on a GPU"
        )
