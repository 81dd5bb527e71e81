"""The engine configurations that can be compared, by name."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vllm_ddtree.cli.errors import CommandError, one_line
from vllm_ddtree.config import check_budget

NAMES = "plain, plain-again, dflash[-N], ddtree[-N], no-lookup[-N], fixed-N, ngram[-N] or NAME=JSON"
_OPTIONS: dict[str, dict[str, Any]] = {
    "ddtree": {},
    "no-lookup": {"context_lookup": False},
    "fixed": {"budget_policy": "fixed", "context_lookup": False},
}
_NGRAM_LENGTHS = (3, 7)


@dataclass(frozen=True)
class Variant:
    name: str
    speculative_config: dict[str, Any] | None
    # Variants of one family differ in length, and only the fastest is shown.
    family: str


def expand(typed: str, drafter: str) -> list[Variant]:
    """One variant, or a family if a chain's length is left open."""
    if "=" in typed:
        return [_custom(typed, drafter)]
    name = typed.strip().lower().replace("_", "-")
    if name in ("plain", "plain-again"):
        return [Variant(name, None, name)]
    found = re.fullmatch(r"(dflash|ngram|ddtree|no-lookup|fixed)(?:-([1-9]\d*))?", name)
    if found is None or name == "fixed":
        raise CommandError(f"there is no variant {typed!r}; the variants are {NAMES}")
    kind, size = found[1], int(found[2]) if found[2] else None
    if size is not None or kind in _OPTIONS:
        return [Variant(name, speculative_config(kind, size, drafter), name)]
    lengths = _NGRAM_LENGTHS if kind == "ngram" else _dflash_lengths(drafter)
    return [Variant(f"{kind}-{n}", speculative_config(kind, n, drafter), kind) for n in lengths]


def speculative_config(kind: str, size: int | None, drafter: str) -> dict[str, Any]:
    config: dict[str, Any] = {"method": "ddtree" if kind in _OPTIONS else kind}
    if kind == "ngram":
        # A step is as wide with a match as without, so the shortest match is worth trying.
        config |= {"prompt_lookup_min": 1, "prompt_lookup_max": 5}
    else:
        config["model"] = drafter
    if size is not None:
        try:
            check_budget(size)
        except ValueError as error:
            raise CommandError(error) from None
        config["num_speculative_tokens"] = size
    if options := _OPTIONS.get(kind):
        config["speculator_options"] = dict(options)
    return config


def fixed_with_lookup(budget: int, drafter: str) -> dict[str, Any]:
    config = speculative_config("ddtree", budget, drafter)
    return config | {"speculator_options": {"budget_policy": "fixed"}}


def _custom(typed: str, drafter: str) -> Variant:
    name, _, text = (part.strip() for part in typed.partition("="))
    try:
        config = json.loads(text)
    except ValueError as error:
        raise CommandError(f"the config of the variant {name!r} is not JSON: {error}") from None
    if not name or not isinstance(config, dict):
        raise CommandError(f'write a variant as NAME={{"method": ...}}, not as {typed!r}')
    config = {"method": "ddtree"} | config
    if config["method"] in ("ddtree", "dflash"):
        config.setdefault("model", drafter)
    return Variant(name, config, name)


def _dflash_lengths(drafter: str) -> list[int]:
    """The drafter's whole depth, and about a half and a quarter of it."""
    config = read_config(drafter)
    block_size = (config.get("dflash_config") or {}).get("block_size") or config.get("block_size")
    if not isinstance(block_size, int) or block_size < 2:
        raise CommandError(
            f"the config.json of {drafter} has block_size {block_size!r}, so it is no DFlash "
            "drafter; check --drafter"
        )
    return sorted({max(1, (block_size - 1) // share) for share in (1, 2, 4)})


def read_config(model: str) -> dict[str, Any]:
    path = Path(model, "config.json")
    try:
        if not path.parent.is_dir():
            from huggingface_hub import hf_hub_download

            path = Path(hf_hub_download(model, "config.json"))
        return json.loads(path.read_bytes())
    except Exception as error:
        raise CommandError(f"cannot read the config.json of {model}: {one_line(error)}") from None
