"""What every family's builder returns, and the steps that they share."""

import json
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors.torch import save_file


@dataclass(frozen=True)
class Pair:
    target: Path
    drafter: Path | None  # None for an MTP head in the target's checkpoint
    stock: dict  # the stock method's speculative config
    engine_args: dict = field(default_factory=dict)

    def tree_config(self, budget=15, **options):
        """The stock config, with the method changed and a fixed budget in place of the length."""
        spec = self.stock | {"method": "ddtree", "num_speculative_tokens": budget}
        return spec | {"speculator_options": {"budget_policy": "fixed"} | options}


def noise(*shape, seed):
    """Of variance 1, and the same on every CPU."""
    return torch.randint(-127, 128, shape, generator=torch.Generator().manual_seed(seed)) / 73.6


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
