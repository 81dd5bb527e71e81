"""Check a DFlash drafter's tensors against its config, from the files' headers.

vLLM's loader does not notice a missing one, and the only symptom would be poor acceptance.
"""

from transformers import PreTrainedConfig
from vllm.config import SpeculativeConfig
from vllm.model_executor.models.qwen3_dflash import DFlashQwen3Model
from vllm.transformers_utils.config import get_safetensors_params_metadata
from vllm.v1.worker.gpu.spec_decode.eagle.eagle3_utils import get_eagle3_aux_layers_from_config
from vllm_ddtree.model_executor.checkpoint import Shapes, check_complete, check_shape, mlp_shapes


def check_drafter(speculative_config: SpeculativeConfig) -> None:
    """Raise `CheckpointError` for a missing or misshapen tensor. vLLM names an extra one."""
    model = speculative_config.draft_model_config
    if model.quantization or model.hf_config.model_type not in ("qwen3", "eagle"):
        return
    headers = get_safetensors_params_metadata(model.model, revision=model.revision)
    if not headers:  # another format, or dummy weights
        return
    rename = DFlashQwen3Model.hf_to_vllm_mapper.get_rename_mapper().map_name
    stored = {rename(name): h["shape"] for name, h in headers.items() if name != "__metadata__"}
    taps = get_eagle3_aux_layers_from_config(speculative_config)
    shapes = _shapes(model.hf_config, len(taps) if taps else model.hf_config.num_hidden_layers)
    check_complete("the drafter", shapes, stored)
    for name, shape in shapes.items():
        check_shape(f"{name} of the drafter", stored[name], shape)


def _shapes(config: PreTrainedConfig, num_taps: int) -> Shapes:
    """The tensors that every DFlash drafter has. The embedding, head and biases are optional."""
    hidden = config.hidden_size
    head = getattr(config, "head_dim", None) or hidden // config.num_attention_heads
    queries, keys = config.num_attention_heads * head, config.num_key_value_heads * head
    shapes: Shapes = {"hidden_norm.weight": (hidden,), "norm.weight": (hidden,)}
    uses_taps = getattr(config, "use_aux_hidden_state", True)
    if (getattr(config, "dflash_config", None) or {}).get("use_aux_hidden_state", uses_taps):
        tap_size = getattr(config, "target_hidden_size", None) or hidden
        shapes["fc.weight"] = (hidden, num_taps * tap_size)
    layer: Shapes = {
        "input_layernorm.weight": (hidden,),
        "post_attention_layernorm.weight": (hidden,),
        "self_attn.q_proj.weight": (queries, hidden),
        "self_attn.k_proj.weight": (keys, hidden),
        "self_attn.v_proj.weight": (keys, hidden),
        "self_attn.o_proj.weight": (hidden, queries),
        "self_attn.q_norm.weight": (head,),
        "self_attn.k_norm.weight": (head,),
        **dict(mlp_shapes("mlp", hidden, config.intermediate_size)),
    }
    for index in range(config.num_hidden_layers):
        shapes.update({f"layers.{index}.{name}": shape for name, shape in layer.items()})
    return shapes
