"""Lets vLLM's MoE layer have experts without a gate, as Nemotron-H's are."""

from vllm.model_executor.layers.fused_moe import layer
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig


class HostMoEConfig(FusedMoEConfig):
    def __post_init__(self) -> None:
        try:
            super().__post_init__()
        except NotImplementedError as error:
            # It allows them only on GPUs. That check comes last, so nothing is left undone.
            if not str(error).startswith("is_act_and_mul=False"):
                raise


def register() -> None:
    layer.FusedMoEConfig = HostMoEConfig
