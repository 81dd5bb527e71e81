"""Names the host's attention for the models that would pick a back end without the platform."""

from vllm.config import VllmConfig
from vllm.model_executor.models.config import MODELS_CONFIG_MAP, Gemma4Config, VerifyAndUpdateConfig
from vllm.v1.attention.backends.registry import AttentionBackendEnum

_MIMO = ("MiMoV2FlashForCausalLM", "MiMoV2ForCausalLM", "MiMoV2OmniForCausalLM")


class HostAttentionDefault(VerifyAndUpdateConfig):
    """They would pick Triton's, which here runs in the interpreter."""

    @staticmethod
    def verify_and_update_config(vllm_config: VllmConfig) -> None:
        attention = vllm_config.attention_config
        attention.backend = attention.backend or AttentionBackendEnum.CUSTOM


def register() -> None:
    """Gemma 4's own hook does nothing but pick among a GPU's back ends."""
    gemma = [name for name, hook in MODELS_CONFIG_MAP.items() if hook is Gemma4Config]
    MODELS_CONFIG_MAP.update(dict.fromkeys((*gemma, *_MIMO), HostAttentionDefault))
