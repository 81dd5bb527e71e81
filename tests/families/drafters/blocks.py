"""Drafters that read a whole block in one pass: DFlash's backbone under each family's head."""

from dataclasses import replace

import torch
from torch.nn.functional import pad

from tests.families.drafters import targets
from tests.families.drafters.pair import noise, with_drafter
from vllm_ddtree._harness.miniatures import kimi, qwen
from vllm_ddtree._harness.miniatures.weights import random_tensors

SIZES = replace(qwen.SIZES, draft_layers=2)
HIDDEN = SIZES.hidden
DEPTH = 7
RANK = 16
TOP_K = 8
CONV = {"conv_kernel_size": 2, "conv_group_size": 16}


def _taps(sizes):
    return {"mask_token_id": sizes.mask_token, "target_layer_ids": sizes.tapped_layers}


def _config(architecture, sizes=SIZES, window=None, **own):
    config = qwen.config(sizes, sizes.draft_layers, window)
    return config | {"architectures": [architecture], "num_target_layers": sizes.layers} | own


def _dflash_config(architecture, sizes=SIZES, window=None, **own):
    settings = _taps(sizes) | {"block_size": DEPTH + 1} | own
    return _config(architecture, sizes, window, dflash_config=settings)


def _backbone(sizes=SIZES):
    return targets.sharpen(random_tensors(kimi.drafter_shapes(sizes), seed=3), loudness=0.5)


def _head(prefix, shapes, seed=5):
    named = [(prefix + name, shape) for name, shape in shapes.items()]
    return {name: tensor.float() for name, tensor in random_tensors(named, seed).items()}


def dflash2_config(sizes=SIZES, **changes):
    own = CONV | {"selector_rank": RANK, "selector_top_k": TOP_K} | changes
    config = _dflash_config("DFlash2DraftModel", sizes, sizes.draft_window, **own)
    return config | {"is_causal": False, "layer_types": ["sliding_attention"] * sizes.draft_layers}


def dflash2_tensors(target, sizes=SIZES):
    tensors = _backbone(sizes)
    taps, groups = CONV["conv_kernel_size"], sizes.hidden // CONV["conv_group_size"]
    convolutions = [
        f"layers.{index}.{part}_conv."
        for index in range(sizes.draft_layers)
        for part in ("attention", "mlp")
    ]
    shapes = {"base_kernel": (2, taps, sizes.hidden)}
    shapes["kernel_projection.weight"] = (2 * taps * groups, sizes.hidden)
    for seed, name in enumerate(convolutions):
        tensors |= _head(name, shapes, seed)
        tensors[f"{name}base_kernel"][:, 0] += 0.8  # a row keeps most of itself
        tensors[f"{name}kernel_projection.weight"] *= 0.2
    before, after = target.bigrams(RANK)
    gate = 0.3 * noise(RANK, sizes.hidden, seed=6) / sizes.hidden**0.5
    gate[:, 0] = 0.6  # of the constant channel, so that an edge keeps its sign
    return tensors | {
        "candidate_selector.predecessor_codebook": before,
        "candidate_selector.successor_codebook": after,
        "candidate_selector.hidden_projection.weight": gate,
    }


def dflash2(folder):
    target = targets.qwen3(folder)
    return with_drafter(folder, target, "dflash", DEPTH, dflash2_config(), dflash2_tensors(target))


def dspine(folder):
    target = targets.qwen3(folder)
    own = {"transfer_dim": RANK, "message_dim": RANK, "transition_top_k": TOP_K, "causal": True}
    shapes = {f"{name}.weight": (RANK, RANK) for name in ("receiver_gate", "predecessor_gate")}
    shapes |= {"message.weight": (RANK, RANK), "gate_bias": (RANK,)}
    for index in range(SIZES.draft_layers):
        shapes[f"readouts.{index}.weight"] = (RANK, HIDDEN)
        shapes[f"writes.{index}.weight"] = (HIDDEN, RANK)
    tensors = _backbone() | _head("injection.", shapes)
    for index in range(SIZES.draft_layers):
        tensors[f"injection.writes.{index}.weight"].mul_(0.5)[0] = 0
    # The last write carries the parent's bigram scores to the head's rows.
    tensors["transfer_codebook"] = target.bigrams(RANK)[0] / RANK**0.5
    tensors["injection.message.weight"].mul_(0.3).diagonal().add_(1)
    last = tensors[f"injection.writes.{SIZES.draft_layers - 1}.weight"]
    last[:, : len(targets.LIKELY)] = 1.5 * target.directions().T
    config = _dflash_config("DSpineDraftModel", **own)
    return with_drafter(folder, target, "dflash", DEPTH, config, tensors)


def lilicorr(folder):
    width, heads = 32, 2
    own = {"hidden_size": width, "num_heads": heads, "num_layers": 1, "mlp_ratio": 2.0}
    own |= {"candidate_topk": TOP_K, "factor_dim": RANK, "vector_eps": 1e-6, "logit_scale": 4.0}
    linears = dict.fromkeys(("token_proj", "pass_hidden_proj", "context_proj"), (width, HIDDEN))
    linears |= dict.fromkeys(("out_head", "in_head", "anchor_out_head"), (RANK, width))
    linears |= {
        "feature_norm": (5,),
        "feature_mlp.up_proj": (width, 5),
        "feature_mlp.down_proj": (width, width),
        "layers.0.attn.out_proj": (width, width),
        "layers.0.mlp.up_proj": (2 * width, width),
        "layers.0.mlp.down_proj": (width, 2 * width),
        "factor_input_proj": (width, 3 * width),
    }
    shapes = {f"{name}.weight": shape for name, shape in linears.items()}
    shapes |= {f"{name}.bias": shape[:1] for name, shape in linears.items()}
    norms = ("layers.0.attn_norm", "layers.0.mlp_norm", "output_norm", "anchor_norm")
    shapes |= {f"{name}.weight": (width,) for name in norms}
    shapes |= {
        "layers.0.attn.in_proj_weight": (3 * width, width),
        "layers.0.attn.in_proj_bias": (3 * width,),
        "slot_embedding": (1, 1, DEPTH, 1, width),
        "rank_embedding": (1, 1, 1, own["candidate_topk"], width),
        "relative_slot_bias": (heads, 2 * DEPTH + 1),
        "same_slot_bias": (heads,),
    }
    own = {f"lilicorr_{key}": value for key, value in own.items()}
    config = _dflash_config("LiLiCorrDraftModel", **own)
    target, tensors, head = targets.qwen3(folder), _backbone(), _head("", shapes)
    _favour_the_ring(tensors, head, target)
    tensors |= {f"lilicorr.{name}": tensor for name, tensor in head.items()}
    return with_drafter(folder, target, "dflash", DEPTH, config, tensors)


def _favour_the_ring(backbone, head, target):
    """LiLiCorr's first channels say which token a candidate is. Its edges then match neighbours."""
    count = len(targets.LIKELY)
    embeddings = target.embeddings()[targets.LIKELY].double()
    head["token_proj.weight"].mul_(0.5)[:count] = 6 * torch.linalg.pinv(embeddings).T
    shifts = {"factor_input_proj": 0, "in_head": 0, "out_head": 1, "anchor_out_head": 1}
    for name, shift in shifts.items():
        weight = head[f"{name}.weight"].mul_(0.4)
        weight[:count, :count] += torch.eye(count).roll(shift, 0)
    # The anchor's state is the row before its token, whose scores tell which token that is.
    backbone["fc.weight"][1 : 1 + count] = pad(target.directions(), (0, HIDDEN))
    head["context_proj.weight"][:count, 1 : 1 + count] += 2 * torch.eye(count)
    head["anchor_out_head.bias"][:count] = 0.5  # only the edges keep unlikely candidates out


def markov_head(target, rank=RANK):
    before, after = target.bigrams(rank)
    return {"markov_head.markov_w1.weight": before, "markov_head.markov_w2.weight": after}


def dspark(folder, rank=RANK, reduced=False):
    target = targets.qwen3(folder)
    config = _config("Qwen3DSparkModel", block_size=DEPTH, markov_rank=rank, **_taps(SIZES))
    tensors = _backbone() | (markov_head(target, rank) if rank else {})
    if reduced:
        tensors |= target.reduced_vocabulary()
        name = "markov_head.markov_w2.weight"
        tensors[name] = tensors[name][tensors["t2d"]]
        config["draft_vocab_size"] = len(tensors["d2t"])
    return with_drafter(folder, target, "dspark", DEPTH, config, tensors)


def dspark_recurrent(folder):
    """vLLM's only recurrent head is Mistral Large 4's, which needs a GPU. So this one is ours."""
    target = targets.qwen3(folder)
    shapes = {"carry.weight": (RANK, RANK), "read.weight": (RANK, HIDDEN)}
    tensors = _backbone() | markov_head(target) | _head("recurrence.", shapes)
    tensors["recurrence.read.weight"][:, 0] = 0
    config = _config("Qwen3DSparkModel", block_size=DEPTH, markov_rank=RANK, **_taps(SIZES))
    ours = {"Qwen3DSparkModel": "tests.families.drafters.recurrent_head:RecurrentDSpark"}
    return with_drafter(
        folder, target, "dspark", DEPTH, config, tensors, model_class_overrides=ours
    )


def xpress(folder):
    target, width = targets.qwen3(folder), 32
    own = {"block_size": DEPTH + 1, "rank": RANK, "mlp_hidden": width, "topc": 16, "num_passes": 3}
    config = _dflash_config("Qwen3XPressModel") | {f"xpress_{k}": v for k, v in own.items()}
    shapes = {
        "down_h.weight": (RANK, HIDDEN),
        "down_g.weight": (RANK, HIDDEN),
        "in_proj.weight": (RANK, 3 * RANK),
        "mix.L": (RANK, DEPTH + 1, DEPTH + 1),
        "mlp.gate_proj.weight": (width, RANK),
        "mlp.up_proj.weight": (width, RANK),
        "mlp.down_proj.weight": (RANK, width),
    }
    tensors = _backbone() | _head("xpress_head.", shapes)
    tensors["xpress_head.w1.weight"], tensors["xpress_head.w2.weight"] = target.bigrams(RANK)
    tensors["xpress_head.in_proj.weight"].mul_(0.4).diagonal(2 * RANK).add_(1)
    return with_drafter(folder, target, "dflash", DEPTH, config, tensors)
