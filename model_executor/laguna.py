"""Laguna and its drafter, each with one fault of vLLM 0.35 mended.

Both are the stock ones unless the method is `ddtree` or the platform is the host.
"""

from collections.abc import Iterable, Iterator

import torch
from vllm.config import VllmConfig
from vllm.model_executor.model_loader.weight_utils import default_weight_loader
from vllm.model_executor.models import laguna, laguna_dflash

from vllm_ddtree.plugin import host_platform

_STORED = ".mlp.experts.e_score_correction_bias"
_HELD = ".mlp.experts.router.e_score_correction_bias"


class LagunaForCausalLM(laguna.LagunaForCausalLM):
    """Loads the routers' biases.

    The checkpoint stores each among the experts' tensors, whose loader drops it. A plain checkpoint
    would then fail to load, and a quantized one would route with a bias of zero.
    """

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        self._loads_biases = _is_configured(vllm_config)

    def load_weights(self, weights: Iterable[tuple[str, torch.Tensor]]) -> set[str]:
        if not self._loads_biases:
            return super().load_weights(weights)
        parameters, biases = dict(self.named_parameters()), set()

        def others() -> Iterator[tuple[str, torch.Tensor]]:
            for name, tensor in weights:
                held = name.replace(_STORED, _HELD)
                if held != name and held in parameters:  # another pipeline stage's is not
                    bias = parameters[held]
                    getattr(bias, "weight_loader", default_weight_loader)(bias, tensor)
                    biases.add(held)
                else:
                    yield name, tensor

        return super().load_weights(others()) | biases


class DFlashLagunaForCausalLM(laguna_dflash.DFlashLagunaForCausalLM):
    """Names its attention layers, so that each gets the slots of its own KV group.

    vLLM would give them all the first group's, which in another group are the target's entries.
    """

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        if _is_configured(vllm_config):  # vLLM goes by whether the attribute exists
            names = [layer.self_attn.attn.layer_name for layer in self.model.layers]
            self.get_draft_kv_cache_layer_names = names.copy


def _is_configured(config: VllmConfig) -> bool:
    method = getattr(config.speculative_config, "custom_method", None)
    return method == "ddtree" or host_platform() is not None
