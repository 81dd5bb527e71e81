"""The miniature targets, retuned so that a drafter can follow them and its inputs show.

The miniatures favour one token, which every drafter would pick whatever it is given. Here the
likely tokens form a ring: each favours the next, and the context often overrules it.
"""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file

from tests.families import hybrids
from tests.families.drafters.pair import noise, save
from vllm_ddtree._harness.miniatures import kimi, qwen
from vllm_ddtree._harness.miniatures.weights import LIKELY_TOKENS

LIKELY = list(LIKELY_TOKENS)
RING = torch.tensor([-1.2, 1.5, 0.8, 0.3, 0.0])  # a token's score for the one this far ahead
HEAD_GAIN = 1.5


@dataclass(frozen=True)
class Target:
    path: Path

    def config(self):
        return json.loads((self.path / "config.json").read_text())

    def tensors(self):
        return {n: t.float() for n, t in load_file(self.path / "model.safetensors").items()}

    def embeddings(self):
        return _named(self.tensors(), "embed_tokens.weight")

    def head(self):
        return _named(self.tensors(), "lm_head.weight")

    def directions(self):
        """[len(LIKELY), hidden], orthonormal: where the head reads each likely token's score."""
        return torch.nn.functional.pad(self.head()[LIKELY, 1:], (1, 0)) / HEAD_GAIN

    def bigrams(self, rank):
        """Two [vocab, rank] factors of about what a token's embedding adds to the next logits."""
        embeddings = self.embeddings()
        before, after = noise(2, len(embeddings), rank, seed=11)
        before[:, : len(LIKELY)] = embeddings @ self.directions().T
        after *= 0.2 / rank**0.5
        after[LIKELY, range(len(LIKELY))] = 1
        return before, after

    def reduced_vocabulary(self):
        """A third of the tokens, which lacks one likely token: their head, `d2t` and `t2d`."""
        head = self.head()
        kept = torch.arange(len(head)) % 3 == 1
        kept[LIKELY] = True
        kept[LIKELY[-1]] = False
        (ids,) = kept.nonzero(as_tuple=True)
        return {"lm_head.weight": head[ids], "d2t": ids - torch.arange(len(ids)), "t2d": kept}


def _named(tensors, ending):
    return next(tensor for name, tensor in tensors.items() if name.endswith(ending))


def sharpen(tensors, loudness):
    """Each head attends to a few rows, so that one wrong row shows. `loudness` scales a layer."""
    tensors = {name: tensor.float().clone() for name, tensor in tensors.items()}
    for name, tensor in tensors.items():
        if name.endswith("q_norm.weight"):
            tensor += 2  # this also suits the norms that add 1 to their weights
        elif name.endswith("q_b_proj.weight"):
            tensor *= 1.5
        elif name.endswith(("o_proj.weight", "out_proj.weight", "down_proj.weight")):
            tensor *= loudness
        elif name.endswith(("v_proj.weight", "kv_a_proj_with_mqa.weight")):
            tensor[:, 0] = 0  # the constant channel would favour one token everywhere
    return tensors


def _retune(path, loudness):
    target = Target(path)
    tensors = sharpen(target.tensors(), loudness)
    head, embeddings = _named(tensors, "lm_head.weight"), _named(tensors, "embed_tokens.weight")
    # Disjoint channels make the directions orthogonal.
    directions = head[LIKELY].sign() * (
        torch.arange(head.shape[1]) % len(LIKELY) == torch.arange(len(LIKELY))[:, None]
    )
    directions[:, 0] = 0
    directions /= directions.norm(dim=1, keepdim=True)
    head[LIKELY] = HEAD_GAIN * directions
    scores = torch.stack([*(RING.roll(place) for place in range(len(LIKELY))), 0 * RING])
    tokens = [*LIKELY, qwen.SIZES.mask_token]
    embeddings[tokens] += (scores - embeddings[tokens] @ directions.T) @ directions
    save(path, target.config(), tensors)
    return target


def qwen3(folder):
    return _retune(qwen.write(folder / "qwen3").target, loudness=0.4)


def qwen35(folder):
    return _retune(shutil.copytree(hybrids.miniature("qwen3.5").target, folder / "qwen35"), 0.3)


def kimi_k26(folder):
    return _retune(kimi.write(folder / "kimi", int4=False).target, loudness=0.4)
