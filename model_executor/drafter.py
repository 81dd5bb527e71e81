"""Check a DFlash drafter's tensors against its config, from the files' headers.

vLLM's loader does not notice a missing one, and the only symptom would be poor acceptance.
"""

from collections.abc import Container

from transformers import PreTrainedConfig
from vllm.config import SpeculativeConfig
from vllm.logger import init_logger
from vllm.model_executor.models.qwen3_dflash import DFlashQwen3Model
from vllm.transformers_utils.config import get_safetensors_params_metadata
from vllm.v1.worker.gpu.spec_decode.eagle.eagle3_utils import get_eagle3_aux_layers_from_config
from vllm_ddtree.model_executor.checkpoint import Shapes, check_complete, check_shape, mlp_shapes

logger = init_logger(f"vllm.{__name__}")

# vLLM's Qwen3 drafter loads each of these whole, or from its parts.
_FUSED = {
    "self_attn.qkv_proj.weight": tuple(f"self_attn.{part}_proj.weight" for part in "qkv"),
    "mlp.gate_up_proj.weight": ("mlp.gate_proj.weight", "mlp.up_proj.weight"),
}


def check_drafter(speculative_config: SpeculativeConfig) -> None:
    """Raise `CheckpointError` for a missing or misshapen tensor. vLLM names an extra one."""
    model = speculative_config.draft_model_config
    if model.quantization:
        return
    loader, _ = model.registry.resolve_model_cls(model.architectures, model)
    if (list_tensors := _FAMILIES.get(loader.__name__)) is None:
        logger.warning_once(
            "ddtree does not know the tensors of a %s, so they get vLLM's own checks only.",
            loader.__name__,
        )
        return
    headers = get_safetensors_params_metadata(model.model, revision=model.revision)
    if not headers:  # another format, or dummy weights
        return
    rename = DFlashQwen3Model.hf_to_vllm_mapper.get_rename_mapper().map_name
    stored = {rename(name): h["shape"] for name, h in headers.items() if name != "__metadata__"}
    shapes = list_tensors(speculative_config, stored)
    check_complete("the drafter", shapes, stored)
    for name, shape in shapes.items():
        check_shape(f"{name} of the drafter", stored[name], shape)


def _qwen3(spec: SpeculativeConfig, stored: Container[str]) -> Shapes:
    config = spec.draft_model_config.hf_config
    hidden = config.hidden_size
    shapes: Shapes = {"hidden_norm.weight": (hidden,), "norm.weight": (hidden,)}
    uses_taps = getattr(config, "use_aux_hidden_state", True)
    if (getattr(config, "dflash_config", None) or {}).get("use_aux_hidden_state", uses_taps):
        num_taps = len(get_eagle3_aux_layers_from_config(spec) or ()) or config.num_hidden_layers
        tap_size = getattr(config, "target_hidden_size", None) or hidden
        shapes["fc.weight"] = (hidden, num_taps * tap_size)
    for index in range(config.num_hidden_layers):
        layer = _attention(config, config.num_attention_heads)
        layer.update(mlp_shapes("mlp", hidden, config.intermediate_size))
        for name in _FUSED:
            if f"layers.{index}.{name}" in stored:
                _fuse(layer, name)
        shapes.update({f"layers.{index}.{name}": shape for name, shape in layer.items()})
    return shapes


def _laguna(spec: SpeculativeConfig, stored: Container[str]) -> Shapes:
    config = spec.draft_model_config.hf_config
    hidden, tap_size = config.hidden_size, spec.target_model_config.get_hidden_size()
    num_taps = len(get_eagle3_aux_layers_from_config(spec) or ())
    shapes: Shapes = {"hidden_norm.weight": (hidden,), "norm.weight": (hidden,)}
    shapes["fc.weight"] = (hidden, num_taps * tap_size)
    shapes.update({f"aux_hidden_norms.{tap}.weight": (tap_size,) for tap in range(num_taps)})
    for index, num_heads in enumerate(config.num_attention_heads_per_layer):
        layer = _attention(config, num_heads)
        _fuse(layer, "self_attn.qkv_proj.weight")
        if config.gating:
            gates_each = 1 if config.gating in (True, "per-head") else config.head_dim
            layer["self_attn.g_proj.weight"] = (num_heads * gates_each, hidden)
        if not config.num_experts or config.mlp_layer_types[index] == "dense":
            layer.update(mlp_shapes("mlp", hidden, config.intermediate_size))
        shapes.update({f"layers.{index}.{name}": shape for name, shape in layer.items()})
    return shapes


# By the class that loads the drafter. The embedding, the head and biases are optional in each.
_FAMILIES = {"DFlashQwen3ForCausalLM": _qwen3, "DFlashLagunaForCausalLM": _laguna}


def _attention(config: PreTrainedConfig, num_heads: int) -> Shapes:
    """With the norms on each side of it."""
    hidden = config.hidden_size
    head = getattr(config, "head_dim", None) or hidden // num_heads
    queries, keys = num_heads * head, config.num_key_value_heads * head
    return {
        "input_layernorm.weight": (hidden,),
        "post_attention_layernorm.weight": (hidden,),
        "self_attn.q_proj.weight": (queries, hidden),
        "self_attn.k_proj.weight": (keys, hidden),
        "self_attn.v_proj.weight": (keys, hidden),
        "self_attn.o_proj.weight": (hidden, queries),
        "self_attn.q_norm.weight": (head,),
        "self_attn.k_norm.weight": (head,),
    }


def _fuse(layer: Shapes, name: str) -> None:
    rows, columns = zip(*map(layer.pop, _FUSED[name]), strict=True)
    layer[name] = (sum(rows), columns[0])
