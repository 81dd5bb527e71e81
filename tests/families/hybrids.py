"""Miniature hybrids, as transformers saves them. Each takes the miniature Qwen3's drafter.

The middle one of their three layers attends. The others forget slowly and write loudly, so that an
answer depends on their states.
"""

import json
import re
import tempfile
from functools import cache
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from vllm_ddtree._harness.miniatures import qwen
from vllm_ddtree._harness.miniatures.tokenizer import TOKEN_IDS, write_tokenizer
from vllm_ddtree._harness.miniatures.weights import random_tensors

SHARED = {
    "vocab_size": qwen.SIZES.vocab,
    "hidden_size": qwen.SIZES.hidden,
    "intermediate_size": 128,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "pad_token_id": None,
    "eos_token_id": TOKEN_IDS["[EOS]"],
}
ROPE = {"rope_type": "default", "rope_theta": 10000.0}
GDN = SHARED | {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
MROPE = {"mrope_interleaved": True, "mrope_section": [2, 1, 1], "partial_rotary_factor": 0.25}
VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
# Name: the architecture, and the config as it is published.
FAMILIES = {
    "qwen3.5": (
        "Qwen3_5ForConditionalGeneration",
        {
            "model_type": "qwen3_5",
            "text_config": GDN | {"rope_parameters": ROPE | MROPE, "mamba_ssm_dtype": "float32"},
            "vision_config": VISION | {"out_hidden_size": 64, "num_position_embeddings": 4},
        },
    ),
    "qwen3-next": (
        "Qwen3NextForCausalLM",
        GDN
        | {"model_type": "qwen3_next", "rope_parameters": ROPE | {"partial_rotary_factor": 0.25}}
        | {"num_experts": 4, "num_experts_per_tok": 2}
        | {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 32},
    ),
    "nemotron-h": (
        "NemotronHForCausalLM",
        SHARED
        | {"model_type": "nemotron_h", "hybrid_override_pattern": "M*M", "chunk_size": 16}
        | {"mamba_num_heads": 8, "mamba_head_dim": 16, "n_groups": 2, "ssm_state_size": 16},
    ),
    "kimi-linear": (
        "KimiLinearForCausalLM",
        SHARED
        | {"model_type": "kimi_linear", "num_key_value_heads": 4, "mla_use_nope": True}
        | {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
        | {"first_k_dense_replace": 2, "num_experts": 4, "num_experts_per_token": 2}
        | {"moe_intermediate_size": 32, "num_shared_experts": 1, "routed_scaling_factor": 1.5}
        | {"rms_norm_eps": 1e-5}
        | {
            "linear_attn_config": {
                "kda_layers": [1, 3],
                "full_attn_layers": [2],
                "num_heads": 4,
                "head_dim": 16,
                "short_conv_kernel_size": 4,
            }
        },
    ),
    "lfm3": (
        "Lfm3ForCausalLM",
        SHARED
        | {"model_type": "lfm3", "layer_types": ["conv", "full_attention", "conv"]}
        | {"rope_parameters": {"full_attention": ROPE}, "conv_L_cache": 3}
        | {"use_sandwich_norm": False},
    ),
}
# The miniatures' weights go by Qwen3's names.
_AS_IN_QWEN = {"out_proj": "o_proj", "w2.": "down_proj.", "embeddings": "embed_tokens"}


class HybridPair(qwen.Pair):
    def oracle(self):
        import transformers

        (name,) = json.loads((self.target / "config.json").read_text())["architectures"]
        model = getattr(transformers, name).from_pretrained(self.target, dtype=torch.float32)
        return model.eval().requires_grad_(False)


@cache
def _scratch():
    return tempfile.TemporaryDirectory(prefix="hybrids-")


@cache
def miniature(family):
    import transformers

    architecture, config = FAMILIES[family]
    folder = Path(_scratch().name) / family
    model_class = getattr(transformers, architecture)
    model = model_class(model_class.config_class.from_dict(json.loads(json.dumps(config))))
    # Under some seeds the drafter's first choice is never right.
    _fill(model, seed=4 if family == "kimi-linear" else 2)
    model.bfloat16().save_pretrained(folder)
    # transformers gives Kimi's dense layers the name of its experts, unlike the published files.
    tensors = load_file(folder / "model.safetensors").items()
    tensors = {re.sub(r"block_sparse_moe(?=\.\w+_proj)", "mlp", n): t.clone() for n, t in tensors}
    save_file(tensors, folder / "model.safetensors")
    published = config | {"architectures": [architecture], "dtype": "bfloat16"}
    (folder / "config.json").write_text(json.dumps(published))
    write_tokenizer(folder)
    return HybridPair(folder, qwen.miniature().drafter)


@torch.no_grad()
def _fill(model, seed):
    parameters = {}
    for name, parameter in model.named_parameters():
        for own, usual in _AS_IN_QWEN.items():
            name = name.replace(own, usual)
        parameters[name] = parameter
    shapes = [(name, parameter.shape) for name, parameter in parameters.items()]
    for name, tensor in random_tensors(shapes, seed).items():
        parameter = parameters[name]
        if name.endswith("A_log"):
            tensor = torch.linspace(-3, 0, tensor.numel()).view_as(tensor)
        elif "norm" in name and not parameter.any():  # these add 1 to their weights
            tensor = tensor - 1
        elif name.endswith("experts.down_proj"):
            tensor[:, 0] = 0
        elif name.endswith("lm_head.weight"):
            tensor[:, 1:] *= 2
            tensor[tensor[:, 0] == -12, 0] = -40  # keeps the unlikely tokens unlikely
        parameter.copy_(tensor)


def assert_as_transformers(oracle, prompts, answers):
    """In the tokens, and also in their logprobs, which show a wrong state far sooner."""
    for prompt, answer in zip(prompts, answers, strict=True):
        logits = oracle(torch.tensor([prompt + answer.tokens])).logits[0, len(prompt) - 1 : -1]
        best, tokens = logits.log_softmax(1).max(1)
        assert answer.tokens == tokens.tolist()
        steps = zip(answer.output.outputs[0].logprobs, answer.tokens, strict=True)
        found = torch.tensor([step[token].logprob for step, token in steps])
        torch.testing.assert_close(found, best, atol=2e-4, rtol=0)
