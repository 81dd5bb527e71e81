"""A miniature Qwen3 and a drafter that is often right about it."""

import json
import random
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from vllm_ddtree._harness.miniatures import kimi
from vllm_ddtree._harness.miniatures.tokenizer import TOKEN_IDS, write_tokenizer
from vllm_ddtree._harness.miniatures.weights import random_tensors

SIZES = replace(kimi.MINIATURE, layers=3, draft_layers=1, tapped_layers=(0, 2))
# For prompts whose answers are read as text: stray bytes would upset the detokenizer.
LETTERS = range(65, 123)


@dataclass(frozen=True)
class Pair:
    target: Path
    drafter: Path

    def oracle(self) -> torch.nn.Module:
        from transformers import AutoModelForCausalLM

        model = AutoModelForCausalLM.from_pretrained(self.target, dtype=torch.float32)
        return model.eval().requires_grad_(False)


def config(sizes: kimi.Sizes, num_layers: int, window: int | None) -> dict[str, Any]:
    # With a window, every other layer has it, so that the cache has two groups.
    kinds = ["sliding_attention" if window else "full_attention", "full_attention"] * num_layers
    return {
        "model_type": "qwen3",
        "dtype": "bfloat16",
        "vocab_size": sizes.vocab,
        "hidden_size": sizes.hidden,
        "hidden_act": "silu",
        "intermediate_size": sizes.dense_width,
        "num_hidden_layers": num_layers,
        "num_attention_heads": sizes.heads,
        "num_key_value_heads": sizes.draft_kv_heads,
        "head_dim": sizes.draft_head_size,
        "layer_types": kinds[:num_layers],
        "use_sliding_window": bool(window),
        "sliding_window": window,
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000.0,
        "max_position_embeddings": 16384,
        "tie_word_embeddings": False,
    }


def write(
    folder: Path,
    head_size: int = 32,
    block_size: int = 8,
    window: int | None = None,
    vocab: int | None = None,
) -> Pair:
    """With a `vocab` of its own, a pair has no tokenizer and no favoured tokens."""
    sizes = replace(SIZES, draft_head_size=head_size)
    if vocab:
        sizes = replace(sizes, vocab=vocab, mask_token=vocab - 1)
    pair = Pair(folder / "target", folder / "drafter")
    pair.target.mkdir(parents=True)
    pair.drafter.mkdir()

    # The drafter's layers are Qwen3's, so its list of tensors serves for the target's too.
    layers = kimi.drafter_shapes(replace(sizes, draft_layers=sizes.layers))
    shapes = [(f"model.{n}", shape) for n, shape in layers if n.startswith(("layers", "norm"))]
    table = (sizes.vocab, sizes.hidden)
    shapes += [("model.embed_tokens.weight", table), ("head" if vocab else "lm_head.weight", table)]
    tensors = random_tensors(shapes, seed=2)
    if vocab:
        tensors["lm_head.weight"] = 1.5 * tensors.pop("head")
    save_file(tensors, pair.target / "model.safetensors")
    settings = config(sizes, sizes.layers, window) | {"architectures": ["Qwen3ForCausalLM"]}
    if not vocab:
        settings["eos_token_id"] = TOKEN_IDS["[EOS]"]
        write_tokenizer(pair.target)
    (pair.target / "config.json").write_text(json.dumps(settings))

    tensors = random_tensors(kimi.drafter_shapes(sizes), seed=3)
    save_file(tensors, pair.drafter / "model.safetensors")
    settings = config(sizes, sizes.draft_layers, None) | {
        "architectures": ["DFlashDraftModel"],
        "block_size": block_size,
        "num_target_layers": sizes.layers,
        "dflash_config": {
            "mask_token_id": sizes.mask_token,
            "target_layer_ids": sizes.tapped_layers,
        },
    }
    (pair.drafter / "config.json").write_text(json.dumps(settings))
    return pair


@cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="qwen-")


def miniature(head_size: int = 32, block_size: int = 8, window: int | None = None) -> Pair:
    """Written once a process.

    vLLM's own Qwen3 ignores a `window`, so such a target needs `model_impl="transformers"`.
    """
    return _miniature(head_size, block_size, window)


@cache
def _miniature(head_size: int, block_size: int, window: int | None) -> Pair:
    name = f"{head_size}-{block_size}-{window}"
    return write(Path(_scratch().name) / name, head_size, block_size, window)


def prompts(
    lengths: Iterable[int], seed: int = 0, ids: Sequence[int] = range(360)
) -> list[list[int]]:
    generator = random.Random(seed)
    return [[generator.choice(ids) for _ in range(length)] for length in lengths]
