"""A miniature Kimi K2.6 and its drafter, in the published on-disk format.

The weights are random. To make drafts land anyway, one channel of the residual stream is constant,
and the head reads it as a bias that leaves only a few likely tokens. Which of them comes next
depends on the whole context in the target, and on the tapped states in the drafter.
"""

import json
import math
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32
from safetensors.torch import load_file, save_file
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

SPECIAL_TOKENS = [
    "[BOS]",
    "[EOS]",
    "<|im_end|>",
    "<|im_user|>",
    "<|im_assistant|>",
    "<|im_system|>",
    "<|im_middle|>",
    "<|media_begin|>",
    "<|media_content|>",
    "<|media_end|>",
    "<|media_pad|>",
    "[UNK]",
    "[PAD]",
]
# Not special, so that they reach the parsers as text.
MARKERS = [
    "<think>",
    "</think>",
    "<|tool_calls_section_begin|>",
    "<|tool_calls_section_end|>",
    "<|tool_call_begin|>",
    "<|tool_call_argument_begin|>",
    "<|tool_call_end|>",
]
TOKEN_IDS = {token: 384 - 20 + i for i, token in enumerate(SPECIAL_TOKENS + MARKERS)}
# Token: bias. Both halves of the vocabulary have some, so both of two shards offer candidates.
LIKELY_TOKENS = {ord("e"): 0.0, 300: -0.4, ord("t"): -0.8, 260: -1.2, ord(" "): -1.6}

CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_{{ m.role if m.role != 'tool' else 'system' }}|>{{ m.role }}"
    "<|im_middle|>{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_assistant|>assistant<|im_middle|><think>{% endif %}"
)


@dataclass(frozen=True)
class Sizes:
    vocab: int
    hidden: int
    layers: int
    heads: int
    q_rank: int
    nope: int
    value: int
    dense_width: int
    expert_width: int
    experts: int
    top_k: int
    yarn_from: int
    draft_layers: int
    draft_kv_heads: int
    draft_head_size: int
    draft_window: int
    tapped_layers: tuple[int, ...]
    mask_token: int
    vision: tuple[int, int, int, int]  # hidden, width, heads, layers


# fmt: off
PUBLISHED = Sizes(
    vocab=163840, hidden=7168, layers=61, heads=64, q_rank=1536, nope=128, value=128,
    dense_width=18432, expert_width=2048, experts=384, top_k=8, yarn_from=4096,
    draft_layers=6, draft_kv_heads=8, draft_head_size=128, draft_window=2048,
    tapped_layers=(1, 12, 24, 35, 47, 58), mask_token=163838, vision=(1152, 4304, 16, 27),
)
# Two stages meet after layer 2, and three after layers 1 and 3. So in both a tap is on a boundary,
# and the middle of three stages passes taps through.
MINIATURE = Sizes(
    vocab=384, hidden=64, layers=6, heads=4, q_rank=48, nope=32, value=16,
    dense_width=128, expert_width=64, experts=8, top_k=3, yarn_from=32,
    draft_layers=2, draft_kv_heads=2, draft_head_size=32, draft_window=24,
    tapped_layers=(0, 1, 2, 4), mask_token=TOKEN_IDS["[UNK]"], vision=(32, 64, 2, 1),
)
# fmt: on
LATENT, ROPE, GROUP = 512, 64, 32  # vLLM's MLA takes few latent sizes


def _positions(sizes):
    yarn = {"type": "yarn", "factor": 64.0, "original_max_position_embeddings": sizes.yarn_from}
    yarn |= {"beta_fast": 32.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0}
    return {
        "rope_theta": 50000.0,
        "rope_scaling": yarn,
        "max_position_embeddings": 64 * sizes.yarn_from,
    }


def target_config(sizes, int4=True):
    ids = {"bos_token_id": "[BOS]", "eos_token_id": "<|im_end|>", "pad_token_id": "[PAD]"}
    shared = {key: TOKEN_IDS[token] for key, token in ids.items()}
    shared |= {"dtype": "bfloat16", "tie_word_embeddings": False}
    text = {
        "architectures": ["DeepseekV3ForCausalLM"],
        "model_type": "kimi_k2",
        "vocab_size": sizes.vocab,
        "hidden_size": sizes.hidden,
        "num_hidden_layers": sizes.layers,
        "num_nextn_predict_layers": 0,
        "rms_norm_eps": 1e-5,
        "hidden_act": "silu",
        "num_attention_heads": sizes.heads,
        "num_key_value_heads": sizes.heads,
        "q_lora_rank": sizes.q_rank,
        "kv_lora_rank": LATENT,
        "qk_nope_head_dim": sizes.nope,
        "qk_rope_head_dim": ROPE,
        "v_head_dim": sizes.value,
        "first_k_dense_replace": 1,
        "moe_layer_freq": 1,
        "intermediate_size": sizes.dense_width,
        "moe_intermediate_size": sizes.expert_width,
        "n_routed_experts": sizes.experts,
        "n_shared_experts": 1,
        "num_experts_per_tok": sizes.top_k,
        "n_group": 1,
        "topk_group": 1,
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.827,
        **_positions(sizes),
        **shared,
    }
    if int4:
        weights = {"type": "int", "num_bits": 4, "symmetric": True, "dynamic": False}
        weights |= {"strategy": "group", "group_size": GROUP}
        plain = ("self_attn", "shared_experts", r"mlp\.(gate|up|gate_up|down)_proj", "lm_head")
        text["quantization_config"] = {
            "quant_method": "compressed-tensors",
            "format": "pack-quantized",
            "quantization_status": "compressed",
            "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
            "ignore": [f"re:.*{name}.*" for name in plain]
            + ["re:vision_tower.*", "re:mm_projector.*"],
        }
    keys = ("hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers")
    vision = dict(zip(keys, sizes.vision, strict=True))
    vision |= {"patch_size": 14, "merge_kernel_size": [2, 2], "mm_projector_type": "patchmerger"}
    return {
        "architectures": ["KimiK25ForConditionalGeneration"],
        "model_type": "kimi_k25",
        "image_token_id": TOKEN_IDS["<|media_pad|>"],
        "use_unified_vision_chunk": True,
        "text_config": text,
        "vision_config": vision,
        **shared,
    }


def drafter_config(sizes):
    return {
        "architectures": ["DFlashDraftModel"],
        "model_type": "qwen3",
        "dtype": "bfloat16",
        "block_size": 8,
        "dflash_config": {
            "mask_token_id": sizes.mask_token,
            "target_layer_ids": sizes.tapped_layers,
        },
        "num_target_layers": sizes.layers,
        "vocab_size": sizes.vocab,
        "hidden_size": sizes.hidden,
        "intermediate_size": sizes.dense_width,
        "num_hidden_layers": sizes.draft_layers,
        "num_attention_heads": sizes.heads,
        "num_key_value_heads": sizes.draft_kv_heads,
        "head_dim": sizes.draft_head_size,
        "layer_types": ["sliding_attention"] * (sizes.draft_layers - 1) + ["full_attention"],
        "use_sliding_window": True,
        "sliding_window": sizes.draft_window,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": False,
        **_positions(sizes),
    }


def _mlp(name, hidden, width):
    yield f"{name}.gate_proj.weight", (width, hidden)
    yield f"{name}.up_proj.weight", (width, hidden)
    yield f"{name}.down_proj.weight", (hidden, width)


def text_shapes(s):
    """The target's text tensors before packing. Written apart from the product's own list."""
    yield "language_model.model.embed_tokens.weight", (s.vocab, s.hidden)
    for index in range(s.layers):
        layer = f"language_model.model.layers.{index}"
        yield f"{layer}.input_layernorm.weight", (s.hidden,)
        yield f"{layer}.post_attention_layernorm.weight", (s.hidden,)
        yield f"{layer}.self_attn.q_a_proj.weight", (s.q_rank, s.hidden)
        yield f"{layer}.self_attn.q_a_layernorm.weight", (s.q_rank,)
        yield f"{layer}.self_attn.q_b_proj.weight", (s.heads * (s.nope + ROPE), s.q_rank)
        yield f"{layer}.self_attn.kv_a_proj_with_mqa.weight", (LATENT + ROPE, s.hidden)
        yield f"{layer}.self_attn.kv_a_layernorm.weight", (LATENT,)
        yield f"{layer}.self_attn.kv_b_proj.weight", (s.heads * (s.nope + s.value), LATENT)
        yield f"{layer}.self_attn.o_proj.weight", (s.hidden, s.heads * s.value)
        if index == 0:
            yield from _mlp(f"{layer}.mlp", s.hidden, s.dense_width)
            continue
        yield f"{layer}.mlp.gate.weight", (s.experts, s.hidden)
        yield f"{layer}.mlp.gate.e_score_correction_bias", (s.experts,)
        yield from _mlp(f"{layer}.mlp.shared_experts", s.hidden, s.expert_width)
        for expert in range(s.experts):
            yield from _mlp(f"{layer}.mlp.experts.{expert}", s.hidden, s.expert_width)
    yield "language_model.model.norm.weight", (s.hidden,)
    yield "language_model.lm_head.weight", (s.vocab, s.hidden)


def vision_shapes(s):
    hidden, width, _, layers = s.vision
    weights = {"vision_tower.patch_embed.proj": (hidden, 3, 14, 14)}
    for index in range(layers):
        block = {"norm0": (hidden,), "norm1": (hidden,), "wqkv": (3 * hidden, hidden)}
        block |= {"wo": (hidden, hidden), "mlp.fc0": (width, hidden), "mlp.fc1": (hidden, width)}
        weights |= {f"vision_tower.encoder.blocks.{index}.{k}": v for k, v in block.items()}
    weights["vision_tower.encoder.final_layernorm"] = weights["mm_projector.pre_norm"] = (hidden,)
    weights["mm_projector.proj.0"] = (4 * hidden, 4 * hidden)
    weights["mm_projector.proj.2"] = (s.hidden, 4 * hidden)
    yield "vision_tower.patch_embed.pos_emb.weight", (64, 64, hidden)
    for name, shape in weights.items():
        yield f"{name}.weight", shape
        yield f"{name}.bias", shape[:1]


def drafter_shapes(s):
    queries, keys = s.heads * s.draft_head_size, s.draft_kv_heads * s.draft_head_size
    yield "fc.weight", (s.hidden, s.hidden * len(s.tapped_layers))
    yield "hidden_norm.weight", (s.hidden,)
    yield "norm.weight", (s.hidden,)
    for index in range(s.draft_layers):
        layer = f"layers.{index}"
        yield f"{layer}.input_layernorm.weight", (s.hidden,)
        yield f"{layer}.post_attention_layernorm.weight", (s.hidden,)
        yield f"{layer}.self_attn.q_proj.weight", (queries, s.hidden)
        yield f"{layer}.self_attn.k_proj.weight", (keys, s.hidden)
        yield f"{layer}.self_attn.v_proj.weight", (keys, s.hidden)
        yield f"{layer}.self_attn.o_proj.weight", (s.hidden, queries)
        yield f"{layer}.self_attn.q_norm.weight", (s.draft_head_size,)
        yield f"{layer}.self_attn.k_norm.weight", (s.draft_head_size,)
        yield from _mlp(f"{layer}.mlp", s.hidden, s.dense_width)


def _random_tensors(shapes, seed):
    generator = torch.Generator().manual_seed(seed)
    tensors = {}
    for name, shape in shapes:
        # Whole numbers are drawn alike on every CPU, unlike normal ones. The variance is 1.
        noise = torch.randint(-127, 128, shape, generator=generator) / 73.6
        if name.endswith("bias"):
            tensor = 0.1 * noise
        elif len(shape) == 1:
            tensor = 1 + 0.1 * noise
        else:
            tensor = noise / math.sqrt(math.prod(shape[1:]))
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            tensor[0] = 0  # nothing writes to the constant channel
            tensor *= 1.5 if "o_proj" in name else 0.4
        elif name.endswith("embed_tokens.weight"):
            tensor = noise
            tensor[:, 0] = 2
        elif name.endswith("lm_head.weight"):
            tensor[:, 0] = -12
            for token, bias in LIKELY_TOKENS.items():
                tensor[token, 0] = bias
        tensors[name] = tensor if "e_score" in name else tensor.bfloat16()
    return tensors


def _pack_experts(tensors):
    for name in [name for name in tensors if ".experts." in name]:
        weight = tensors.pop(name)
        groups = weight.float().unflatten(1, (-1, GROUP))
        scales = (groups.abs().amax(2) / 7.9).clamp(min=1e-4).bfloat16()
        values = (groups / scales[..., None]).round().clamp(-8, 7).flatten(1).to(torch.int8)
        tensors[f"{name}_packed"] = pack_to_int32(values, 4).contiguous()
        tensors[f"{name}_scale"] = scales
        tensors[f"{name}_shape"] = torch.tensor(weight.shape, dtype=torch.int32)


def _unpack_experts(tensors):
    for name in [name.removesuffix("_packed") for name in tensors if name.endswith("_packed")]:
        shape = torch.Size(tensors.pop(f"{name}_shape").tolist())
        values = unpack_from_int32(tensors.pop(f"{name}_packed"), 4, shape)
        tensors[name] = values * tensors.pop(f"{name}_scale").float().repeat_interleave(GROUP, 1)


def _write_json(path, content):
    path.write_text(json.dumps(content, indent=1))


def _write_tokenizer(folder):
    # The byte-level alphabet shifts the bytes that do not print; ids here are the bytes' values.
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    shifted = iter(c for c in alphabet if ord(c) > 255)
    pieces = [chr(byte) if chr(byte) in alphabet else next(shifted) for byte in range(256)]
    pieces += [f"w{i}" for i in range(256, min(TOKEN_IDS.values()))]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.add_tokens([AddedToken(marker, normalized=False) for marker in MARKERS])
    tokenizer.save(str(folder / "tokenizer.json"))
    roles = {f"{role}_token": f"[{role.upper()}]" for role in ("bos", "eos", "unk", "pad")}
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": CHAT_TEMPLATE}
    _write_json(folder / "tokenizer_config.json", settings | roles)


def write_configs(folder, sizes, int4=True):
    """Write everything but the weights to `folder`/target and `folder`/drafter."""
    target, drafter = folder / "target", folder / "drafter"
    target.mkdir(parents=True)
    drafter.mkdir()
    _write_json(target / "config.json", target_config(sizes, int4))
    _write_json(drafter / "config.json", drafter_config(sizes))
    _write_tokenizer(target)
    media = {"patch_size": 14, "merge_kernel_size": 2, "temporal_merge_kernel_size": 4}
    media |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "fixed_output_tokens": None}
    media |= {"in_patch_limit": 64, "in_patch_limit_each_frame": 16}
    media |= {"in_patch_limit_video": None, "patch_limit_on_one_side": 16}
    _write_json(target / "preprocessor_config.json", {"media_proc_cfg": media})
    return Kimi(target, drafter)


@dataclass(frozen=True)
class Kimi:
    target: Path
    drafter: Path

    def tensors(self):
        return load_file(self.target / "model.safetensors")

    def oracle(self):
        """The text model in transformers, in float32. It shares no layer with vLLM."""
        from transformers import DeepseekV3Config, DeepseekV3ForCausalLM

        settings = target_config(MINIATURE, int4=False)["text_config"]
        del settings["model_type"], settings["dtype"]
        model = DeepseekV3ForCausalLM(DeepseekV3Config(**settings, attn_implementation="eager"))
        tensors = self.tensors()
        _unpack_experts(tensors)
        prefix = "language_model."
        state = {k.removeprefix(prefix): v.float() for k, v in tensors.items() if prefix in k}
        for index, layer in enumerate(model.model.layers):
            # transformers fixes these two at 1e-6, where vLLM follows the config.
            layer.self_attn.q_a_layernorm.variance_epsilon = settings["rms_norm_eps"]
            layer.self_attn.kv_a_layernorm.variance_epsilon = settings["rms_norm_eps"]
            if index:
                name, ids = f"model.layers.{index}.mlp.experts", range(MINIATURE.experts)
                gate, up, down = (
                    torch.stack([state.pop(f"{name}.{i}.{kind}_proj.weight") for i in ids])
                    for kind in ("gate", "up", "down")
                )
                state[f"{name}.gate_up_proj"] = torch.cat((gate, up), dim=1)
                state[f"{name}.down_proj"] = down
        model.load_state_dict(state)
        return model.eval().requires_grad_(False)


def write(folder, int4=True):
    kimi = write_configs(folder, MINIATURE, int4)
    tensors = _random_tensors([*text_shapes(MINIATURE), *vision_shapes(MINIATURE)], seed=0)
    drafter = _random_tensors(drafter_shapes(MINIATURE), seed=1)
    # Blunt attention would average a long context, and the answer would settle into a loop.
    for name in tensors:
        if "q_b_proj" in name:
            tensors[name] *= 1.5
        elif "o_proj" in name:
            tensors[name] *= 0.5
    drafter["norm.weight"][1:] *= 0.5  # an unsure drafter grows wide trees
    if int4:
        _pack_experts(tensors)
    save_file(tensors, kimi.target / "model.safetensors")
    save_file(drafter, kimi.drafter / "model.safetensors", metadata={"format": "pt"})
    return kimi


@cache
def _scratch():
    return tempfile.TemporaryDirectory(prefix="kimi-")


@cache
def _written(int4):
    return write(Path(_scratch().name) / ("int4" if int4 else "plain"), int4)


def miniature(int4=True):
    """The miniature, written once a process."""
    return _written(int4)
