"""What every family's builder returns, and the steps that they share."""

import json
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from vllm_ddtree._harness.miniatures import qwen
from vllm_ddtree._harness.miniatures.weights import LIKELY_TOKENS

LIKELY = list(LIKELY_TOKENS)


@dataclass(frozen=True)
class Pair:
    target: Path
    drafter: Path | None  # None for an MTP head in the target's checkpoint
    stock: dict  # the stock method's speculative config
    engine_args: dict = field(default_factory=dict)


@dataclass(frozen=True)
class Target:
    path: Path

    @property
    def config(self):
        config = json.loads((self.path / "config.json").read_text())
        return config.get("text_config", config)

    def tensors(self):
        return {n: t.float() for n, t in load_file(self.path / "model.safetensors").items()}

    def tensor(self, ending):
        (found,) = (t for name, t in self.tensors().items() if name.endswith(ending))
        return found

    def bigrams(self, rank):
        """Two [vocab, rank] factors of what a token's embedding alone adds to the next logits.

        A head that starts from them is right more often than chance. Their other columns are noise.
        """
        embeddings, head = self.tensor("embed_tokens.weight"), self.tensor("lm_head.weight")
        before, after = noise(2, len(head), rank, seed=11)
        before[:, : len(LIKELY)] = embeddings[:, 1:] @ head[LIKELY, 1:].T
        after *= 0.3 / rank**0.5
        after[LIKELY, range(len(LIKELY))] = 1
        return before, after


def qwen3_target(folder):
    return Target(qwen.write(folder / "qwen3").target)


def noise(*shape, seed):
    """Of variance 1, and the same on every CPU."""
    return torch.randint(-127, 128, shape, generator=torch.Generator().manual_seed(seed)) / 73.6


def reduced_vocabulary(target):
    """A third of the tokens, with all but one of the likely ones: their head, `d2t` and `t2d`."""
    head = target.tensor("lm_head.weight")
    kept = torch.arange(len(head)) % 3 == 1
    kept[LIKELY] = True
    kept[LIKELY[-1]] = False
    (ids,) = kept.nonzero(as_tuple=True)
    return {"lm_head.weight": head[ids], "d2t": ids - torch.arange(len(ids)), "t2d": kept}


def save(folder, config, tensors=None):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=1))
    if tensors is not None:
        stored = {
            name: t.bfloat16() if t.is_floating_point() and "e_score" not in name else t
            for name, t in tensors.items()
        }
        stored = {n: t.clone(memory_format=torch.contiguous_format) for n, t in stored.items()}
        save_file(stored, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def with_drafter(folder, target, method, depth, config, tensors, **engine_args):
    drafter = save(folder / "drafter", config, tensors)
    stock = {"method": method, "model": str(drafter), "num_speculative_tokens": depth}
    return Pair(target.path, drafter, stock, engine_args)
