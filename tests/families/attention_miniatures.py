"""Gemma 4, MiMo-V2 and Qwen3-VL at a small size, with the keys of their published configs."""

import json
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from vllm_ddtree._harness.miniatures import qwen
from vllm_ddtree._harness.miniatures.tokenizer import TOKEN_IDS, write_tokenizer

# vLLM spells these out for Qwen. They take the places of the shared tokenizer's own.
BEGIN, IMAGE, END, VIDEO = "<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"
REPLACED = {
    BEGIN: "<|media_begin|>",
    IMAGE: "<|media_pad|>",
    END: "<|media_end|>",
    VIDEO: "<|media_content|>",
}
SLIDING, FULL = "sliding_attention", "full_attention"
VOCAB = 400
WINDOW = 6
TEXT = {
    "vocab_size": VOCAB,
    "hidden_size": qwen.SIZES.hidden,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "max_position_embeddings": 4096,
    "eos_token_id": TOKEN_IDS["[EOS]"],
}


@dataclass
class Miniature:
    target: Path
    drafter: Path
    model: torch.nn.Module  # transformers' own
    processor: object


def _write_tokenizer(target, special_tokens=None):
    write_tokenizer(target)
    vocabulary = target / "tokenizer.json"
    for new, old in REPLACED.items():
        vocabulary.write_text(vocabulary.read_text().replace(old, new))
    settings = target / "tokenizer_config.json"
    extra = {"extra_special_tokens": special_tokens or {}}
    settings.write_text(json.dumps(json.loads(settings.read_text()) | extra))


def write_qwen_processor(target, patch_size, longest_side):
    """With its tokenizer. Returns the entries that the model's config needs."""
    tokens = {"vision_start_token": BEGIN, "vision_end_token": END}
    tokens |= {"image_token": IMAGE, "video_token": VIDEO}
    _write_tokenizer(target, tokens)
    size = {"shortest_edge": (2 * patch_size) ** 2, "longest_edge": longest_side**2}
    transformers.Qwen3VLProcessor(
        transformers.Qwen2VLImageProcessor(patch_size=patch_size, size=size),
        transformers.AutoTokenizer.from_pretrained(target),
        transformers.Qwen3VLVideoProcessor(patch_size=patch_size, size=size),
    ).save_pretrained(target)
    return {f"{name}_id": TOKEN_IDS[REPLACED[token]] for name, token in tokens.items()}


def _write(folder, config, auto_class, special_tokens=None):
    target = folder / "family"
    if not target.exists():
        target.mkdir()
        _write_tokenizer(target, special_tokens)
    (target / "config.json").write_text(json.dumps(config))

    model = auto_class.from_config(AutoConfig.from_pretrained(target), dtype=torch.float32)
    model.eval().requires_grad_(False)
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        noise = torch.randint(-127, 128, tensor.shape, generator=generator) / 73.6
        if tensor.dim() > 1:
            tensor.copy_(noise / tensor.shape[-1] ** 0.5)
        elif name.endswith(("sinks", "model.norm.weight")):
            tensor.copy_(2 * noise)  # with signs, so that a tied head does not echo its input
        else:
            tensor.copy_(0.1 * noise + (0 if name.endswith("bias") else 1))
    model.get_output_embeddings().weight[min(TOKEN_IDS.values()) :] *= 0.1  # never the best
    model.save_pretrained(target)
    (target / "config.json").write_text(json.dumps(config))  # not in transformers' newer keys
    tokenizer = transformers.AutoTokenizer.from_pretrained(target)
    return Miniature(target, qwen.write(folder, vocab=VOCAB).drafter, model, tokenizer)


def gemma4(folder, head_size=32, **changes):
    """The 31B's wide global heads, whose values are their keys, and the E2B's shared KV and
    per-layer embeddings. An image has a token for each square of 12 pixels."""
    text = TEXT | {
        "model_type": "gemma4_text",
        "num_hidden_layers": 5,
        # A mask over an image reaches the answer only through a later layer with KV of its own.
        "layer_types": [SLIDING, FULL, SLIDING, SLIDING, FULL],
        "sliding_window": WINDOW,
        "use_bidirectional_attention": "vision",
        "head_dim": head_size,
        "num_key_value_heads": 2,
        "global_head_dim": 2 * head_size,
        "num_global_key_value_heads": 1,
        "attention_k_eq_v": True,
        "num_kv_shared_layers": 2,
        "hidden_size_per_layer_input": 8,
        "vocab_size_per_layer_input": VOCAB,
        "final_logit_softcapping": 30.0,
        **changes,
    }
    sizes = {"patch_size": 4, "pooling_kernel_size": 3}
    vision = sizes | {
        "model_type": "gemma4_vision",
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "position_embedding_size": 256,
        "default_output_length": 70,
        "standardize": True,
    }
    tokens = {"boi_token": BEGIN, "image_token": IMAGE, "eoi_token": END}
    config = {
        "architectures": ["Gemma4ForConditionalGeneration"],
        "model_type": "gemma4",
        "text_config": text,
        "vision_config": vision,
        "audio_config": None,
        "tie_word_embeddings": True,
        **{f"{name}_id": TOKEN_IDS[REPLACED[token]] for name, token in tokens.items()},
    }
    tokens |= dict.fromkeys(("boa_token", "audio_token", "eoa_token"), VIDEO)
    made = _write(folder, config, AutoModelForImageTextToText, tokens)
    made.processor = transformers.Gemma4Processor(
        transformers.Gemma4AudioFeatureExtractor(),
        transformers.Gemma4ImageProcessor(**sizes, max_soft_tokens=70, do_resize=False),
        made.processor,
        transformers.Gemma4VideoProcessor(**sizes),
    )
    made.processor.save_pretrained(made.target)
    return made


def mimo_v2(folder):
    heads = {"num_attention_heads": 4, "head_dim": 48, "v_head_dim": 32}
    config = TEXT | {
        "architectures": ["MiMoV2FlashForCausalLM"],
        "model_type": "mimo_v2_flash",
        "num_hidden_layers": 3,
        "hybrid_layer_pattern": [0, 1, 1],
        "moe_layer_freq": [0, 1, 1],
        **heads,
        **{f"swa_{name}": size for name, size in heads.items()},
        "num_key_value_heads": 1,
        "swa_num_key_value_heads": 2,
        **dict.fromkeys(("sliding_window", "sliding_window_size", "attention_chunk_size"), WINDOW),
        "add_swa_attention_sink_bias": True,
        "attention_value_scale": 0.707,
        "rope_theta": 5000000,
        "swa_rope_theta": 10000,
        "partial_rotary_factor": 0.334,
        "layernorm_epsilon": 1e-5,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
    }
    made = _write(folder, config, AutoModelForCausalLM)
    # transformers reads `sliding_window_size` as leaving the row itself out, and vLLM does not.
    oracle_config = made.model.config
    oracle_config.sliding_window = WINDOW
    made.model = AutoModelForCausalLM.from_pretrained(made.target, config=oracle_config)
    return made


def qwen3_vl(folder):
    """An image has a token for each square of 12 pixels."""
    rope = {"rope_type": "default", "mrope_section": [6, 5, 5], "mrope_interleaved": True}
    text = TEXT | {
        "model_type": "qwen3_vl_text",
        "num_hidden_layers": 3,
        "head_dim": 32,
        "num_key_value_heads": 2,
        "rope_theta": 100,
        "rope_scaling": rope,
    }
    vision = {
        "depth": 2,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_heads": 2,
        "patch_size": 6,
        "out_hidden_size": text["hidden_size"],
        "num_position_embeddings": 64,
        "deepstack_visual_indexes": [0],
    }
    (folder / "family").mkdir()
    config = {
        "architectures": ["Qwen3VLForConditionalGeneration"],
        "model_type": "qwen3_vl",
        "text_config": text,
        "vision_config": vision,
        "tie_word_embeddings": False,
        **write_qwen_processor(folder / "family", patch_size=6, longest_side=96),
    }
    made = _write(folder, config, AutoModelForImageTextToText)
    made.processor = transformers.AutoProcessor.from_pretrained(made.target)
    return made
