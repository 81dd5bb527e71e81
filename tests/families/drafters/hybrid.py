"""Drafters for Qwen3.5, whose recurrent layers keep a state.

Given the folder of a `target` of other sizes, they write only configs.
"""

import shutil
from dataclasses import replace
from pathlib import Path

from tests.families.drafters import blocks, stepwise, targets
from tests.families.drafters.pair import Pair, save, with_drafter
from vllm_ddtree._harness.miniatures.weights import random_tensors

TEXT_ONLY = {"language_model_only": True}


def mtp(folder, target=None):
    if target is None:
        own = targets.qwen35(folder)
        tensors = own.tensors() | _mtp_tensors(own)
    else:
        own, tensors = targets.Target(shutil.copytree(target, folder / "qwen35")), None
    config = own.config()
    config["text_config"]["mtp_num_hidden_layers"] = 1
    save(own.path, config, tensors)
    stock = {"method": "mtp", "num_speculative_tokens": stepwise.DEPTH}
    return Pair(own.path, None, stock, dict(TEXT_ONLY))


def _mtp_tensors(target):
    attending = "language_model.layers.1."
    shapes = [
        ("mtp.layers.0." + name.partition(attending)[2], tensor.shape)
        for name, tensor in sorted(target.tensors().items())
        if attending in name
    ]
    norms = ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
    shapes += [(f"mtp.{name}.weight", (stepwise.HIDDEN,)) for name in norms]
    tensors = targets.sharpen(random_tensors(shapes, seed=3), loudness=0.8)
    tensors = {n: t - 1 if "norm" in n else t for n, t in tensors.items()}  # these add 1
    return tensors | {"mtp.fc.weight": stepwise.mixer(1.0, 0.2)}


def dflash2(folder, target=None):
    if target is None:
        own = targets.qwen35(folder)
        config, tensors = blocks.dflash2_config(), blocks.dflash2_tensors(own)
    else:
        own, tensors = targets.Target(Path(target)), None
        config = _published_dflash2(own.config()["text_config"])
    return with_drafter(folder, own, "dflash", blocks.DEPTH, config, tensors, **TEXT_ONLY)


def _published_dflash2(text):
    """One layer, as wide as those of Qwen3.8-27B's drafter."""
    sizes = replace(
        blocks.SIZES,
        vocab=text["vocab_size"],
        mask_token=text["vocab_size"] - 1,
        hidden=text["hidden_size"],
        dense_width=text["intermediate_size"],
        layers=text["num_hidden_layers"],
        heads=32,
        draft_kv_heads=8,
        draft_head_size=128,
        draft_layers=1,
        draft_window=2048,
    )
    config = blocks.dflash2_config(sizes, selector_rank=256, selector_top_k=16)
    return config | {"max_position_embeddings": text["max_position_embeddings"]}
