"""The names and shapes of a K2.6 checkpoint's text tensors, from its config, and their checks."""

from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any

from transformers import PreTrainedConfig
from vllm.model_executor.layers.quantization.compressed_tensors.utils import should_ignore_layer

Shapes = dict[str, tuple[int, ...]]

EMBEDDING = "language_model.model.embed_tokens.weight"
FINAL_NORM = "language_model.model.norm.weight"
HEAD = "language_model.lm_head.weight"
ADVICE = "download the checkpoint again, or use the config.json that came with it"


class CheckpointError(ValueError):
    """A checkpoint's tensors are not the ones that its config describes."""


def check_shape(name: str, found: Sequence[int], expected: Sequence[int]) -> None:
    if tuple(found) != tuple(expected):
        raise CheckpointError(
            f"the tensor {name} has shape {list(found)}, but the config implies "
            f"{list(expected)}; {ADVICE}"
        )


def check_complete(owner: str, needed: Iterable[str], found: Container[str]) -> None:
    if missing := [name for name in needed if name not in found]:
        more = f" and {len(missing) - 5} more" if len(missing) > 5 else ""
        raise CheckpointError(f"{owner} lacks {', '.join(missing[:5])}{more}; {ADVICE}")


def has_known_layout(config: PreTrainedConfig) -> bool:
    """Whether the checkpoint is plain, or packed as the published one is."""
    if getattr(config, "num_nextn_predict_layers", 0) or not config.q_lora_rank:
        return False
    quantization = getattr(config, "quantization_config", None)
    return quantization is None or _group_size(quantization) is not None


def outer_shapes(config: PreTrainedConfig) -> Shapes:
    """The tensors outside the decoder layers."""
    table = (config.vocab_size, config.hidden_size)
    return {EMBEDDING: table, FINAL_NORM: (config.hidden_size,), HEAD: table}


def layer_shapes(config: PreTrainedConfig, index: int) -> Shapes:
    """The tensors of one decoder layer."""
    layer = f"language_model.model.layers.{index}"
    hidden, heads = config.hidden_size, config.num_attention_heads
    q_rank, kv_rank = config.q_lora_rank, config.kv_lora_rank
    nope, rope, value = config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim
    shapes: Shapes = {
        "input_layernorm.weight": (hidden,),
        "post_attention_layernorm.weight": (hidden,),
        "self_attn.q_a_proj.weight": (q_rank, hidden),
        "self_attn.q_a_layernorm.weight": (q_rank,),
        "self_attn.q_b_proj.weight": (heads * (nope + rope), q_rank),
        "self_attn.kv_a_proj_with_mqa.weight": (kv_rank + rope, hidden),
        "self_attn.kv_a_layernorm.weight": (kv_rank,),
        "self_attn.kv_b_proj.weight": (heads * (nope + value), kv_rank),
        "self_attn.o_proj.weight": (hidden, heads * value),
    }
    if index < config.first_k_dense_replace or index % getattr(config, "moe_layer_freq", 1):
        shapes.update(mlp_shapes("mlp", hidden, config.intermediate_size))
    else:
        width = config.moe_intermediate_size
        shapes["mlp.gate.weight"] = (config.n_routed_experts, hidden)
        shapes["mlp.gate.e_score_correction_bias"] = (config.n_routed_experts,)
        if config.n_shared_experts:
            shapes.update(mlp_shapes("mlp.shared_experts", hidden, width * config.n_shared_experts))
        quantization = getattr(config, "quantization_config", None)
        group_size = _group_size(quantization) if quantization else None
        for expert in range(config.n_routed_experts):
            shapes.update(mlp_shapes(f"mlp.experts.{expert}", hidden, width, group_size))
    return {f"{layer}.{name}": shape for name, shape in shapes.items()}


def mlp_shapes(
    name: str, hidden: int, width: int, group_size: int | None = None
) -> Iterator[tuple[str, tuple[int, ...]]]:
    sizes = {"gate_proj": (width, hidden), "up_proj": (width, hidden), "down_proj": (hidden, width)}
    for projection, (rows, columns) in sizes.items():
        weight = f"{name}.{projection}.weight"
        if group_size is None:
            yield weight, (rows, columns)
        else:
            yield f"{weight}_packed", (rows, columns // 8)
            yield f"{weight}_scale", (rows, columns // group_size)
            yield f"{weight}_shape", (2,)


def _group_size(quantization: dict[str, Any]) -> int | None:
    """The scales' group size, if the routed experts alone are packed, as symmetric INT4."""
    groups = list((quantization.get("config_groups") or {}).values())
    if quantization.get("format") != "pack-quantized" or len(groups) != 1:
        return None
    weights = groups[0].get("weights") or {}
    published = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group"}
    if any(weights.get(key) != value for key, value in published.items()):
        return None
    if weights.get("actorder") or groups[0].get("input_activations"):
        return None
    if quantization.get("kv_cache_scheme") or groups[0].get("targets") != ["Linear"]:
        return None

    def is_plain(name: str) -> bool:
        return should_ignore_layer(f"language_model.{name}", quantization.get("ignore") or ())

    plain = ("0.self_attn.o_proj", "0.mlp.down_proj", "1.mlp.shared_experts.down_proj")
    if not is_plain("lm_head") or not all(is_plain(f"model.layers.{name}") for name in plain):
        return None
    return None if is_plain("model.layers.1.mlp.experts.0.down_proj") else weights["group_size"]
