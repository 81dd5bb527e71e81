"""Model definitions. Installed as `vllm_ddtree.model_executor`."""

_ARCHITECTURES = {
    # The published config names this wrapper, so ours takes the stock one's name.
    "KimiK25ForConditionalGeneration": "kimi_k26:KimiK26ForConditionalGeneration",
    "KimiK26ForCausalLM": "kimi_k26:KimiK26ForCausalLM",
    "LagunaForCausalLM": "laguna:LagunaForCausalLM",
    "DFlashLagunaForCausalLM": "laguna:DFlashLagunaForCausalLM",
}


def register_models() -> None:
    """Name our models to vLLM. None is imported until a checkpoint asks for it."""
    from vllm import ModelRegistry

    for architecture, path in _ARCHITECTURES.items():
        ModelRegistry.register_model(architecture, f"{__name__}.{path}")
