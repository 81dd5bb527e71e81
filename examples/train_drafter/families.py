"""The families of drafters that the recipe trains, and the options of each."""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from examples.train_drafter import dspark, eagle3
from examples.train_drafter.drafter import Drafter, make_config
from examples.train_drafter.layers import Config
from examples.train_drafter.student import Student
from examples.train_drafter.target import Answer, Target

OPTIONS = ("layers", "block_size", "backbone", "markov_rank", "draft_vocab_size")


@dataclass(frozen=True)
class Plan:
    """A drafter as it is known before the target has answered."""

    config: Config
    taps: list[int]
    build: Callable[[Sequence[Answer]], Student]
    origin: tuple[str, ...] = ()  # digests of the weights that it starts from


def _dflash(target: Target, layers: int = 2, block_size: int = 8) -> Plan:
    config = make_config(target, layers, block_size)
    taps = config["dflash_config"]["target_layer_ids"]
    return Plan(config, taps, lambda _: Drafter(config, target.embedding))


def _dspark(
    target: Target, backbone: Path | None = None, markov_rank: int = 128, **sizes: int
) -> Plan:
    if backbone and sizes:
        raise ValueError("a --backbone has its own sizes; leave out --layers and --block-size")
    start = _load_backbone(backbone, target) if backbone else None
    config = dspark.make_config((start or _dflash(target, **sizes)).config, markov_rank)

    def build(_: Sequence[Answer]) -> Student:
        drafter = dspark.DSparkDrafter(config, target.embedding, target.head)
        if start:
            drafter.inherit(start)
        return drafter

    origin = (_digest(backbone / "model.safetensors"),) if backbone else ()
    return Plan(config, config["target_layer_ids"], build, origin)


def _eagle3(target: Target, block_size: int = 5, draft_vocab_size: int = 16384) -> Plan:
    dflash = _dflash(target, block_size=block_size)
    config = eagle3.make_config(dflash.config, draft_vocab_size)

    def build(answers: Sequence[Answer]) -> Student:
        vocabulary = eagle3.choose_vocabulary(answers, config)
        return eagle3.Eagle3Drafter(config, target.embedding, target.head, vocabulary)

    return Plan(config, dflash.taps, build)


# Family: what plans it, and the options that it takes.
FAMILIES: dict[str, tuple[Callable[..., Plan], set[str]]] = {
    "dflash": (_dflash, {"layers", "block_size"}),
    "dspark": (_dspark, {"layers", "block_size", "backbone", "markov_rank"}),
    "eagle3": (_eagle3, {"block_size", "draft_vocab_size"}),
}


def make_plan(family: str, target: Target, options: dict[str, Any]) -> Plan:
    planner, known = FAMILIES[family]
    if foreign := sorted(set(options) - known):
        flag = "--" + foreign[0].replace("_", "-")
        raise ValueError(f"--family {family} has no {flag}; leave it out")
    return planner(target, **options)


def _load_backbone(folder: Path, target: Target) -> Drafter:
    config, ours = json.loads((folder / "config.json").read_text()), _dflash(target).config
    for key in ("architectures", "hidden_size", "num_target_layers", "vocab_size"):
        if config.get(key) != ours[key]:
            raise ValueError(
                f"the backbone's {key} is {config.get(key)} but should be {ours[key]}; "
                "give a DFlash drafter that was trained for this target"
            )
    try:
        return Drafter.load(folder, target.embedding)
    except (KeyError, RuntimeError) as error:
        raise ValueError(f"{folder} is not laid out as this recipe writes it: {error}") from error


def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()
