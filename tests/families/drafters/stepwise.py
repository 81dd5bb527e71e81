"""Drafters that take a pass for each token: EAGLE, EAGLE-3 and a smaller model."""

import shutil
from dataclasses import replace

import torch
from torch.nn.functional import pad

from tests.families.drafters import targets
from tests.families.drafters.pair import noise, with_drafter
from vllm_ddtree._harness.miniatures import kimi, qwen
from vllm_ddtree._harness.miniatures.weights import random_tensors

SIZES = qwen.SIZES
HIDDEN = SIZES.hidden
DEPTH = 3


def mixer(*weights, seed=7):
    """[HIDDEN, HIDDEN * len(weights)]: a noisy weighted sum, which keeps the constant channel."""
    matrix = 0.5 * noise(HIDDEN, HIDDEN * len(weights), seed=seed) / (HIDDEN * len(weights)) ** 0.5
    matrix[0] = matrix[:, ::HIDDEN] = 0
    matrix += torch.cat([weight * torch.eye(HIDDEN) for weight in weights], dim=1)
    matrix[0] /= sum(weights)
    return matrix


def _llama_config(architecture):
    config = qwen.config(SIZES, 1, None)
    for key in ("layer_types", "use_sliding_window", "sliding_window"):
        del config[key]
    return config | {"model_type": "llama", "architectures": [architecture]}


def _llama_shapes(num_inputs):
    for name, shape in kimi.drafter_shapes(replace(SIZES, draft_layers=1)):
        if name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight")):
            yield name, (shape[0], num_inputs)
        elif name.startswith("layers") and not name.endswith(("q_norm.weight", "k_norm.weight")):
            yield name, shape


def _llama_layer(num_inputs, norms=()):
    shapes = [*_llama_shapes(num_inputs), *((name, (HIDDEN,)) for name in norms)]
    tensors = targets.sharpen(random_tensors(shapes, seed=3), loudness=0.5)
    tensors["layers.0.self_attn.q_proj.weight"] *= 2.5
    return tensors


def token_probe(size):
    """[size, 2 * HIDDEN]. As both query and key, it makes a head attend to the row's own token.

    EAGLE-3 sees a token through attention alone, and needs such a head to follow the ring.
    """
    probe = noise(size, HIDDEN, seed=8) / HIDDEN**0.5
    probe[:, 0] = 0
    return pad(probe, (0, HIDDEN))


def eagle(folder):
    tensors = _llama_layer(HIDDEN)
    del tensors["layers.0.input_layernorm.weight"]
    tensors["fc.weight"] = mixer(0.8, 0.2)  # the embedding, then the hidden state
    config = _llama_config("LlamaForCausalLM")
    return with_drafter(folder, targets.qwen3(folder), "eagle", DEPTH, config, tensors)


def eagle3(folder):
    target = targets.qwen3(folder)
    tensors = _llama_layer(2 * HIDDEN, ["layers.0.hidden_norm.weight", "norm.weight"])
    q, k, v, o = (tensors[f"layers.0.self_attn.{kind}_proj.weight"] for kind in "qkvo")
    size, directions = SIZES.draft_head_size, target.directions()
    q[:size] = k[:size] = 1.8 * token_probe(size)
    v[: len(directions)] = pad(directions, (0, HIDDEN))
    o[:, : len(directions)] = 1.5 * directions.T
    tensors = {name.replace("layers.0", "midlayer"): tensor for name, tensor in tensors.items()}
    tensors |= target.reduced_vocabulary() | {"fc.weight": mixer(0.2, 0.2, 0.2)}
    config = _llama_config("LlamaForCausalLMEagle3") | {"draft_vocab_size": len(tensors["d2t"])}
    # vLLM's default taps need a deeper target.
    config["eagle_aux_hidden_state_layer_ids"] = [1, 2, 3]
    return with_drafter(folder, target, "eagle3", DEPTH, config, tensors)


def draft_model(folder):
    """The target without its last layer."""
    target, kept = targets.qwen3(folder), SIZES.layers - 1
    tensors = {n: t for n, t in target.tensors().items() if f"layers.{kept}." not in n}
    config = target.config() | qwen.config(SIZES, kept, None)
    pair = with_drafter(folder, target, "draft_model", 4, config, tensors)
    for path in target.path.glob("tokenizer*"):
        shutil.copy(path, pair.drafter)
    return pair
