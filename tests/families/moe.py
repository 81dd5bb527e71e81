"""Miniatures of Qwen3-MoE, gpt-oss and Laguna, with the tensors and configs that are published."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from vllm_ddtree._harness.miniatures import qwen
from vllm_ddtree._harness.miniatures.tokenizer import write_tokenizer
from vllm_ddtree._harness.miniatures.weights import random_tensors

SIZES = qwen.SIZES
HIDDEN, HEAD, KV_HEADS = SIZES.hidden, SIZES.draft_head_size, SIZES.draft_kv_heads
EXPERTS, TOP_K, WIDTH = SIZES.experts, SIZES.top_k, 96
WINDOW = 12  # shorter than a page, and than a tree's rows
BLOCK_SIZE = 8
COMMON = {
    "dtype": "bfloat16",
    "vocab_size": SIZES.vocab,
    "hidden_size": HIDDEN,
    "hidden_act": "silu",
    "intermediate_size": SIZES.dense_width,
    "num_hidden_layers": SIZES.layers,
    "num_attention_heads": SIZES.heads,
    "num_key_value_heads": KV_HEADS,
    "head_dim": HEAD,
    "num_experts_per_tok": TOP_K,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 1024,
    "tie_word_embeddings": False,
}
OUTER = {
    "model.embed_tokens.weight": (SIZES.vocab, HIDDEN),
    "model.norm.weight": (HIDDEN,),
    "lm_head.weight": (SIZES.vocab, HIDDEN),
}
QK_NORMS = {"self_attn.q_norm.weight": (HEAD,), "self_attn.k_norm.weight": (HEAD,)}


@dataclass(frozen=True)
class Pair(qwen.Pair):
    unpacked: Path | None = None  # the target as transformers reads it on a CPU

    def oracle(self):
        return qwen.Pair(self.unpacked or self.target, self.drafter).oracle()


def save(folder, config, tensors):
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file({k: v.contiguous() for k, v in tensors.items()}, folder / "model.safetensors")
    write_tokenizer(folder)
    return folder


def attention(num_heads=SIZES.heads):
    return {
        "input_layernorm.weight": (HIDDEN,),
        "post_attention_layernorm.weight": (HIDDEN,),
        "self_attn.q_proj.weight": (num_heads * HEAD, HIDDEN),
        "self_attn.k_proj.weight": (KV_HEADS * HEAD, HIDDEN),
        "self_attn.v_proj.weight": (KV_HEADS * HEAD, HIDDEN),
        "self_attn.o_proj.weight": (HIDDEN, num_heads * HEAD),
    }


def mlp(name, width=WIDTH):
    shapes = {"gate": (width, HIDDEN), "up": (width, HIDDEN), "down": (HIDDEN, width)}
    return {f"{name}.{part}_proj.weight": shape for part, shape in shapes.items()}


def routed():
    shapes = {"mlp.gate.weight": (EXPERTS, HIDDEN)}
    for expert in range(EXPERTS):
        shapes |= mlp(f"mlp.experts.{expert}")
    return shapes


def stack(layers, prefix="model.layers"):
    return {f"{prefix}.{i}.{k}": v for i, layer in enumerate(layers) for k, v in layer.items()}


def qwen3_moe(folder):
    config = COMMON | {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "num_experts": EXPERTS,
        "moe_intermediate_size": WIDTH,
        "norm_topk_prob": True,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
        "rope_theta": 10000.0,
    }
    shapes = OUTER | stack([attention() | QK_NORMS | routed()] * SIZES.layers)
    target = save(folder / "target", config, random_tensors(shapes.items(), seed=2))
    return Pair(target, qwen.miniature().drafter)


def gpt_oss(folder):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    yarn = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 32}
    config = COMMON | {
        "architectures": ["GptOssForCausalLM"],
        "model_type": "gpt_oss",
        "attention_bias": True,
        "intermediate_size": WIDTH,  # vLLM pads it to a multiple of 64
        "num_local_experts": EXPERTS,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
        "sliding_window": WINDOW,
        "swiglu_limit": 7.0,
        "rope_theta": 150000,
        "rope_scaling": yarn | {"beta_fast": 32.0, "beta_slow": 1.0, "truncate": False},
    }
    layer = attention() | {"mlp.router.weight": (EXPERTS, HIDDEN)}
    layer |= {k.replace("weight", "bias"): v[:1] for k, v in layer.items() if len(v) == 2}
    layer["self_attn.sinks"] = (SIZES.heads,)
    layer["mlp.experts.gate_up_proj_bias"] = (EXPERTS, 2 * WIDTH)
    layer["mlp.experts.down_proj_bias"] = (EXPERTS, HIDDEN)
    packed = random_tensors((OUTER | stack([layer] * SIZES.layers)).items(), seed=2)
    unpacked, generator = dict(packed), torch.Generator().manual_seed(2)

    def draw(low, high, *shape):
        return torch.randint(low, high, shape, generator=generator).to(torch.uint8)

    for index in range(SIZES.layers):
        # A scale is a power of two, plus 127. These make some gates pass the clamp.
        for part, rows, columns, scale in (
            ("gate_up", 2 * WIDTH, HIDDEN, 124),
            ("down", HIDDEN, WIDTH, 119),
        ):
            name = f"model.layers.{index}.mlp.experts.{part}_proj"
            blocks = draw(0, 256, EXPERTS, rows, columns // 32, 16)
            scales = draw(scale - 1, scale + 2, EXPERTS, rows, columns // 32)
            if part == "down":
                blocks[:, 0] = 0  # nothing writes to the constant channel
            packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            unpacked[name] = convert_moe_packed_tensors(blocks, scales)
    plain = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens"]
    mxfp4 = {"quant_method": "mxfp4", "modules_to_not_convert": [*plain, "lm_head"]}
    target = save(folder / "target", config | {"quantization_config": mxfp4}, packed)

    # Its published drafter has biases too.
    drafter = shutil.copytree(qwen.miniature().drafter, folder / "drafter")
    tensors = load_file(qwen.miniature().drafter / "model.safetensors")
    projections = [name for name in tensors if "self_attn" in name and "_proj" in name]
    biases = [(name.replace("weight", "bias"), tensors[name].shape[:1]) for name in projections]
    save_file(tensors | random_tensors(biases, seed=3), drafter / "model.safetensors")
    settings = json.loads((drafter / "config.json").read_text()) | {"attention_bias": True}
    (drafter / "config.json").write_text(json.dumps(settings))
    return Pair(target, drafter, save(folder / "unpacked", config, unpacked))


def laguna(folder):
    heads = [4, 6, 6]
    rope = {"rope_type": "default", "rope_theta": 10000.0, "partial_rotary_factor": 1.0}
    config = COMMON | {
        "architectures": ["LagunaForCausalLM"],
        "model_type": "laguna",
        "gating": True,
        "layer_types": ["full_attention", "sliding_attention", "sliding_attention"],
        "mlp_layer_types": ["dense", "sparse", "sparse"],
        "num_attention_heads_per_layer": heads,
        "sliding_window": WINDOW,
        "num_experts": EXPERTS,
        "moe_intermediate_size": WIDTH,
        "shared_expert_intermediate_size": WIDTH,
        "moe_routed_scaling_factor": 2.5,
        "rope_parameters": {
            "full_attention": rope | {"rope_theta": 500000.0, "partial_rotary_factor": 0.5},
            "sliding_attention": rope,
        },
    }

    def gated(num_heads):
        return attention(num_heads) | QK_NORMS | {"self_attn.g_proj.weight": (num_heads, HIDDEN)}

    dense = mlp("mlp", SIZES.dense_width)
    sparse = routed() | mlp("mlp.shared_expert")
    sparse["mlp.experts.e_score_correction_bias"] = (EXPERTS,)
    layers = [gated(count) | (sparse if index else dense) for index, count in enumerate(heads)]
    target = save(folder / "target", config, random_tensors((OUTER | stack(layers)).items(), 2))

    taps = SIZES.tapped_layers
    config = COMMON | {
        "architectures": ["DFlashLagunaForCausalLM"],
        "model_type": "laguna",
        "gating": "per-head",
        "num_hidden_layers": 2,  # which vLLM puts in different KV groups
        "layer_types": ["sliding_attention"] * 2,
        "sliding_window": WINDOW,
        "num_experts": 0,
        "draft_vocab_size": SIZES.vocab,
        "rope_theta": 500000.0,
        "dflash_config": {
            "block_size": BLOCK_SIZE,
            "mask_token_id": SIZES.mask_token,
            "num_target_layers": SIZES.layers,
            "target_layer_ids": taps,
            "causal": True,
        },
    }
    layer = gated(SIZES.heads) | dense
    rows = sum(layer.pop(f"self_attn.{part}_proj.weight")[0] for part in "qkv")
    shapes = stack([layer | {"self_attn.qkv_proj.weight": (rows, HIDDEN)}] * 2, "layers")
    norms = ["norm", "hidden_norm", *(f"aux_hidden_norms.{tap}" for tap in range(len(taps)))]
    shapes |= {f"{norm}.weight": (HIDDEN,) for norm in norms}
    shapes["fc.weight"] = (HIDDEN, len(taps) * HIDDEN)
    return Pair(target, save(folder / "drafter", config, random_tensors(shapes.items(), seed=3)))
