"""Drafters that take a pass for each token: EAGLE, EAGLE-3 and a smaller model."""

import shutil
from dataclasses import replace

import torch

from tests.families.drafters.pair import noise, qwen3_target, reduced_vocabulary, with_drafter
from vllm_ddtree._harness.miniatures import kimi, qwen
from vllm_ddtree._harness.miniatures.weights import random_tensors

SIZES = qwen.SIZES
HIDDEN = SIZES.hidden
DEPTH = 3


def mixer(*weights, seed=7):
    """[HIDDEN, HIDDEN * len(weights)]: a noisy weighted sum, which keeps the constant channel."""
    matrix = 0.5 * noise(HIDDEN, HIDDEN * len(weights), seed=seed) / (HIDDEN * len(weights)) ** 0.5
    matrix[0] = 0
    return matrix + torch.cat([weight * torch.eye(HIDDEN) for weight in weights], dim=1)


def _llama_config(architecture):
    config = qwen.config(SIZES, 1, None)
    for key in ("layer_types", "use_sliding_window", "sliding_window"):
        del config[key]
    return config | {"model_type": "llama", "architectures": [architecture]}


def _llama_layer(num_inputs):
    for name, shape in kimi.drafter_shapes(replace(SIZES, draft_layers=1)):
        if name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight")):
            yield name, (shape[0], num_inputs)
        elif name.startswith("layers") and not name.endswith(("q_norm.weight", "k_norm.weight")):
            yield name, shape


def eagle(folder):
    tensors = random_tensors(_llama_layer(HIDDEN), seed=3)
    del tensors["layers.0.input_layernorm.weight"]
    tensors["fc.weight"] = mixer(0.7, 0.4)  # the embedding, then the hidden state
    config = _llama_config("LlamaForCausalLM")
    return with_drafter(folder, qwen3_target(folder), "eagle", DEPTH, config, tensors)


def eagle3(folder):
    target = qwen3_target(folder)
    shapes = [*_llama_layer(2 * HIDDEN), ("layers.0.hidden_norm.weight", (HIDDEN,))]
    tensors = random_tensors([*shapes, ("norm.weight", (HIDDEN,))], seed=3)
    tensors = {name.replace("layers.0", "midlayer"): tensor for name, tensor in tensors.items()}
    tensors |= reduced_vocabulary(target) | {"fc.weight": mixer(0.2, 0.2, 0.3)}
    config = _llama_config("LlamaForCausalLMEagle3") | {"draft_vocab_size": len(tensors["d2t"])}
    # vLLM's default taps need a deeper target.
    config["eagle_aux_hidden_state_layer_ids"] = [1, 2, 3]
    return with_drafter(folder, target, "eagle3", DEPTH, config, tensors)


def draft_model(folder):
    """The target without its last layer."""
    target, kept = qwen3_target(folder), SIZES.layers - 1
    tensors = {n: t for n, t in target.tensors().items() if f"layers.{kept}." not in n}
    config = target.config | qwen.config(SIZES, kept, None)
    pair = with_drafter(folder, target, "draft_model", 4, config, tensors)
    for path in target.path.glob("tokenizer*"):
        shutil.copy(path, pair.drafter)
    return pair
