"""The engine configurations that can be compared, by name."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from vllm_ddtree.cli.engines import configs
from vllm_ddtree.cli.engines.configs import CONTEXT_METHODS, Config
from vllm_ddtree.cli.engines.drafter import Drafter
from vllm_ddtree.cli.engines.machine import on_host
from vllm_ddtree.cli.errors import CommandError
from vllm_ddtree.config import METHOD

_TREES: dict[str, Config] = {
    "ddtree": {},
    "no-lookup": {"context_lookup": False},
    "fixed": {"budget_policy": "fixed", "context_lookup": False},
}
_CHECKPOINT_METHODS = ("dflash", "dspark", "eagle", "eagle3", "draft_model")
_DRAFTER_METHODS = (*_CHECKPOINT_METHODS, "mtp")
_CONTEXT_LENGTHS = (1, 3, 7, 15)
_KINDS = "|".join(("stock", *_TREES, *_DRAFTER_METHODS, *CONTEXT_METHODS)).replace("_", "-")
NAMES = (
    "plain, plain-again, stock[-N], ddtree[-N], no-lookup[-N], fixed-N, NAME=JSON, or METHOD[-N] "
    f"with one of vLLM's methods ({', '.join((*_DRAFTER_METHODS, *CONTEXT_METHODS))})"
)


@dataclass(frozen=True)
class Variant:
    name: str
    speculative_config: Config | None
    # Variants of one family differ in length, and only the fastest is shown.
    family: str


def check_names(names: Sequence[str], base: Config) -> None:
    """Finds typing mistakes before anything loads."""
    for name in names:
        if "=" in name:
            _custom(name, base)
        else:
            kind, size = _parse(name)
            configs.trees(base, size, **_TREES.get(kind, {}))


def choose(names: Sequence[str], base: Config, identify: Callable[[], Drafter]) -> list[Variant]:
    """`identify` takes seconds, so it is called only for a variant that depends on the drafter."""
    chosen: dict[str, Variant] = {}
    for variant in (variant for name in names for variant in expand(name, base, identify)):
        first = chosen.setdefault(variant.name, variant)
        if first.speculative_config != variant.speculative_config:
            raise CommandError(f"--variants holds {variant.name} twice; drop or rename one")
        if variant.name == variant.family:  # asked for by name, so it has a row of its own
            chosen[variant.name] = variant
    return list(chosen.values())


def expand(typed: str, base: Config, identify: Callable[[], Drafter]) -> list[Variant]:
    """One variant, or families if a chain's length is left open."""
    if "=" in typed:
        return [_custom(typed, base)]
    kind, size = _parse(typed)
    name = kind if size is None else f"{kind}-{size}"
    if kind.startswith("plain"):
        return [Variant(name, None, name)]
    if kind in _TREES:
        return [Variant(name, configs.trees(base, size, **_TREES[kind]), name)]
    if kind in CONTEXT_METHODS or (kind != "stock" and size is not None):
        return _chains(kind, size, base)
    drafter = identify()
    if kind not in ("stock", drafter.method):
        raise CommandError(
            f"the variant {kind} does not fit a target with {drafter}; write stock in its place, "
            "or check --drafter"
        )
    if drafter.method is None:
        # On the host platform, suffix decoding runs in Triton's interpreter, and so is no rival.
        methods = ["ngram"] if on_host() else list(CONTEXT_METHODS)
        return [variant for method in methods for variant in _chains(method, size, base)]
    if not drafter.chains:
        raise CommandError(
            f"stock vLLM refuses {drafter.method} at every length with this --speculative-config; "
            f"--variants {drafter.method}-{drafter.depth} shows why"
        )
    if size is not None:
        return _chains(drafter.method, size, drafter.chains[0])
    each = zip(drafter.lengths, drafter.chains, strict=True)
    return [Variant(f"{drafter.method}-{n}", config, drafter.method) for n, config in each]


def _parse(typed: str) -> tuple[str, int | None]:
    name = typed.strip().lower().replace("_", "-")
    if name in ("plain", "plain-again"):
        return name, None
    found = re.fullmatch(rf"({_KINDS})(?:-([1-9]\d*))?", name)
    if found is None or name == "fixed":
        raise CommandError(f"there is no variant {typed!r}; the variants are {NAMES}")
    kind = found[1] if found[1] in _TREES else found[1].replace("-", "_")
    return kind, int(found[2]) if found[2] else None


def _chains(method: str, length: int | None, base: Config) -> list[Variant]:
    family = f"{method}-{length}" if length else method
    lengths = [length] if length else _CONTEXT_LENGTHS
    return [Variant(f"{method}-{n}", configs.chain(base, method, n), family) for n in lengths]


def _custom(typed: str, base: Config) -> Variant:
    name, _, text = (part.strip() for part in typed.partition("="))
    try:
        own = json.loads(text)
    except ValueError as error:
        raise CommandError(f"the config of the variant {name!r} is not JSON: {error}") from None
    if not name or not isinstance(own, dict):
        raise CommandError(f'write a variant as NAME={{"method": ...}}, not as {typed!r}')
    method = own.get("method", METHOD)
    # The base describes one drafter, so a variant with another takes nothing from it.
    if configs.names_drafter(own) or method not in (METHOD, *_CHECKPOINT_METHODS):
        return Variant(name, {"method": method} | own, name)
    if method != METHOD:
        return Variant(name, configs.chain(base, method, None) | own, name)
    options = configs.options_of(base) | configs.options_of(own)
    return Variant(name, configs.trees(base | own | {configs.OPTIONS: options}), name)
