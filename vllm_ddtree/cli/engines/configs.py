"""Speculative configs, made from a base: the user's drafter and settings, with no method."""

from pathlib import Path
from typing import Any

from vllm_ddtree.cli.errors import CommandError
from vllm_ddtree.config import MAX_BUDGET, METHOD, check_budget, parse_options

Config = dict[str, Any]

OPTIONS = "speculator_options"
BUDGET = "num_speculative_tokens"
# The values of the option `drafter`, which a command takes in place of a folder.
KEYWORDS = ("auto", "mtp", "none")
_CHECKPOINT = ("model", "subfolder")
# In a base, these describe trees.
_OF_TREES = (OPTIONS, BUDGET, "num_speculative_tokens_per_batch_size")
# vLLM's methods that need no drafter.
CONTEXT_METHODS: dict[str, Config] = {
    # A step is as wide with a match as without, so the shortest match is worth trying.
    "ngram": {"prompt_lookup_min": 1, "prompt_lookup_max": 5},
    # With its corpus it would copy a repeated prompt's answer from the run before.
    "suffix": {"suffix_decoding_corpus_tokens": 0},
}


def as_base(typed: Config) -> Config:
    """`--speculative-config`, with each name in one spelling."""
    base = {name.replace("-", "_"): value for name, value in typed.items() if value is not None}
    if (method := base.pop("method", METHOD)) != METHOD:
        raise CommandError(
            f"--speculative-config has the method {method!r}, but the command sets that; drop it"
        )
    budget = base.get(BUDGET, MAX_BUDGET)
    if type(budget) is not int or budget < 1:
        raise CommandError(f"{BUDGET} is {budget!r}; write a whole number above 0, or drop it")
    try:
        check_budget(budget)
        options = parse_options(options_of(base), budget)
    except ValueError as error:
        raise CommandError(error) from None
    return with_options(base, options.model_dump(exclude_unset=True))


def options_of(config: Config) -> Config:
    options = config.get(OPTIONS) or {}
    if not isinstance(options, dict):
        raise CommandError(f'{OPTIONS} is {options!r}; write an object like {{"max_depth": 4}}')
    return options


def is_keyword(drafter: str) -> bool:
    return drafter.lower() in KEYWORDS and not Path(drafter).is_dir()


def with_drafter(config: Config, drafter: str) -> Config:
    """`drafter` is a folder, a hub name or a keyword, and replaces the config's own."""
    rest = _without(config, *_CHECKPOINT)
    if not is_keyword(drafter):
        return {"model": drafter} | rest
    chosen = {} if drafter.lower() == "auto" else {"drafter": drafter.lower()}
    return with_options(rest, _without(options_of(config), "drafter") | chosen)


def names_checkpoint(config: Config) -> bool:
    return any(name in config for name in _CHECKPOINT)


def names_drafter(config: Config) -> bool:
    return names_checkpoint(config) or "drafter" in options_of(config)


def trees(base: Config, budget: int | None = None, **options: Any) -> Config:
    """An option that is given as None is left out."""
    config = {"method": METHOD} | _without(base, OPTIONS)
    options = options_of(base) | options
    if options.get("drafter") == "none" and options.get("context_lookup") is False:
        raise CommandError(
            "with no drafter and no lookup, nothing could be drafted; name a drafter, or keep the "
            "lookup that --no-lookup and the variants no-lookup and fixed-N turn off"
        )
    if budget is not None:
        try:
            check_budget(budget)
        except ValueError as error:
            raise CommandError(error) from None
        config[BUDGET] = budget
        # The engine refuses a depth that the budget cannot reach.
        if (options.get("max_depth") or 0) > budget:
            del options["max_depth"]
    return with_options(config, {name: v for name, v in options.items() if v is not None})


def chain(base: Config, method: str, length: int | None) -> Config:
    """One of vLLM's own methods, with all of the base that is not about trees."""
    config = {"method": method} | CONTEXT_METHODS.get(method, {})
    has_drafter = names_checkpoint(base) or options_of(base).get("drafter") == "mtp"
    # A drafter's settings are no concern of a method that runs without it.
    if not (has_drafter and method in CONTEXT_METHODS):
        config |= _without(base, *_OF_TREES)
    return config if length is None else config | {BUDGET: length}


def with_options(config: Config, options: Config) -> Config:
    return _without(config, OPTIONS) | ({OPTIONS: options} if options else {})


def _without(config: Config, *names: str) -> Config:
    return {name: value for name, value in config.items() if name not in names}
