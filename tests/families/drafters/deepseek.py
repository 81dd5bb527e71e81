"""Drafters with latent attention: DeepSeek-V3's MTP, and EAGLE-3 and DSpark for Kimi K2.6.

Given `sizes`, the two for Kimi write only configs, as `kimi.write_configs` does.
"""

from dataclasses import replace

import torch
from torch.nn.functional import pad

from tests.families.drafters import blocks, stepwise, targets
from tests.families.drafters.pair import Pair, save, with_drafter
from vllm_ddtree._harness.miniatures import kimi
from vllm_ddtree._harness.miniatures.tokenizer import write_tokenizer
from vllm_ddtree._harness.miniatures.weights import random_tensors

SIZES = kimi.MINIATURE
HIDDEN = SIZES.hidden
TEXT_ONLY = {"language_model_only": True}


def _text_config(sizes, **changes):
    return kimi.target_config(sizes, int4=False)["text_config"] | changes


def _layer(prefix, seed, dense=True, num_inputs=HIDDEN, norms=()):
    """One block like the target's, with more norms if it needs them."""
    own = f"language_model.model.layers.{0 if dense else 1}."
    shapes = {n.removeprefix(own): s for n, s in kimi.text_shapes(SIZES) if n.startswith(own)}
    for name in ("self_attn.q_a_proj.weight", "self_attn.kv_a_proj_with_mqa.weight"):
        shapes[name] = (shapes[name][0], num_inputs)
    shapes |= {f"{name}.weight": (HIDDEN,) for name in norms}
    tensors = random_tensors([(prefix + name, shape) for name, shape in shapes.items()], seed)
    return targets.sharpen(tensors, loudness=0.5)


def mtp(folder, num_modules=1):
    """The first three layers of the miniature Kimi's text model, and the modules after them."""
    source, kept = targets.kimi_k26(folder), 3
    left_out = tuple(f"language_model.model.layers.{i}." for i in range(kept, SIZES.layers))
    tensors = {
        name.removeprefix("language_model."): tensor
        for name, tensor in source.tensors().items()
        if name.startswith("language_model.") and not name.startswith(left_out)
    }
    for index in range(kept, kept + num_modules):
        prefix = f"model.layers.{index}."
        tensors |= _layer(prefix, index, dense=False, norms=("enorm", "hnorm", "shared_head.norm"))
        tensors[f"{prefix}eh_proj.weight"] = stepwise.mixer(1.0, 0.2, seed=index)
        tensors[f"{prefix}embed_tokens.weight"] = tensors["model.embed_tokens.weight"]
        tensors[f"{prefix}shared_head.head.weight"] = tensors["lm_head.weight"]
    own = {"model_type": "deepseek_v3", "num_nextn_predict_layers": num_modules}
    target = save(folder / "deepseek", _text_config(replace(SIZES, layers=kept), **own), tensors)
    write_tokenizer(target)
    return Pair(target, None, {"method": "mtp", "num_speculative_tokens": stepwise.DEPTH})


def _kimi(folder, sizes):
    if sizes is None:
        return targets.kimi_k26(folder)
    return targets.Target(kimi.write_configs(folder / "kimi", sizes).target)


def _dense_config(sizes, architecture, **own):
    config = _text_config(sizes, architectures=[architecture], **own)
    routing = ("n_routed_experts", "n_shared_experts", "num_experts_per_tok")
    return {key: value for key, value in config.items() if key not in routing}


def kimi_eagle3(folder, sizes=None):
    target, tensors = _kimi(folder, sizes), None
    if sizes is None:
        sizes, tensors = SIZES, _eagle3_tensors(target)
    taps = sorted({1, sizes.layers // 2, sizes.layers - 1})
    own = {"num_hidden_layers": 1, "draft_vocab_size": sizes.vocab}
    config = _dense_config(sizes, "Eagle3DeepseekV2ForCausalLM", **own)
    config |= {"eagle_aux_hidden_state_layer_ids": taps, "num_aux_hidden_states": len(taps)}
    return with_drafter(folder, target, "eagle3", stepwise.DEPTH, config, tensors, **TEXT_ONLY)


def _eagle3_tensors(target):
    tensors = _layer("layers.0.", seed=3, num_inputs=2 * HIDDEN, norms=["hidden_norm"])
    names = ("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj")
    q_a, q_b, kv_a, kv_b, o = (tensors[f"layers.0.self_attn.{name}.weight"] for name in names)
    # The first head finds the row's own token, and writes its scores.
    size, directions = SIZES.nope, target.directions()
    count = len(directions)
    q_a[:size] = kv_a[:size] = stepwise.token_probe(size)
    kv_a[size : size + count] = pad(directions, (0, HIDDEN))
    q_b[: size + kimi.ROPE] = 0
    q_b[:size, :size] = 3 * torch.eye(size)
    kv_b[: size + count] = torch.eye(size + count, kimi.LATENT)
    o[:, :count] = 1.5 * directions.T
    tensors |= random_tensors([("norm.weight", (HIDDEN,))], seed=4)
    return tensors | {"fc.weight": stepwise.mixer(0.2, 0.2, 0.2)}


def kimi_dspark(folder, sizes=None):
    target, tensors, rank = _kimi(folder, sizes), None, 256
    if sizes is None:
        sizes, tensors, rank = SIZES, _dspark_tensors(target), blocks.RANK
    own = {
        "model_type": "k3_dspark",
        "num_hidden_layers": sizes.draft_layers,
        "target_hidden_size": sizes.hidden,
        "target_layer_ids": sizes.tapped_layers,
        "num_target_layers": len(sizes.tapped_layers),
        "mask_token_id": sizes.mask_token,
        "block_size": blocks.DEPTH,
        "markov_rank": rank,
    }
    config = _dense_config(sizes, "K3DSparkModel", **own)
    config["rope_parameters"] = config.pop("rope_scaling") | {"rope_type": "yarn"}
    return with_drafter(folder, target, "dspark", blocks.DEPTH, config, tensors, **TEXT_ONLY)


def _dspark_tensors(target):
    shapes = [("context_proj.weight", (HIDDEN, HIDDEN * len(SIZES.tapped_layers)))]
    shapes += [("context_norm.weight", (HIDDEN,)), ("final_norm.weight", (HIDDEN,))]
    tensors = random_tensors(shapes, seed=3) | blocks.markov_head(target)
    for index in range(SIZES.draft_layers):
        tensors |= _layer(f"layers.{index}.", seed=4 + index)
    return tensors
