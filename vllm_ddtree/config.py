"""The options of `speculator_options`, and their validation."""

from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

METHOD = "ddtree"
DEFAULT_BUDGET = 31
MAX_BUDGET = 512


class TreeOptions(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    drafter: Literal["auto", "mtp", "none"] = "auto"
    draft_depth: int | None = Field(default=None, ge=1, le=MAX_BUDGET)
    max_depth: int | None = Field(default=None, ge=1)
    budget_policy: Literal["fixed", "adaptive"] = "adaptive"
    context_lookup: bool = True
    kernels: Literal["auto", "cuda", "triton", "cpp", "torch"] = "auto"

    @field_validator("drafter", "budget_policy", "context_lookup", "kernels", mode="before")
    @classmethod
    def _ignore_case(cls, value: Any) -> Any:
        return value.strip().lower() if isinstance(value, str) else value

    @field_validator("draft_depth", "max_depth", mode="before")
    @classmethod
    def _refuse_bool(cls, value: Any) -> Any:
        if isinstance(value, bool):
            raise ValueError("input should be a whole number")
        return value


def check_budget(budget: int) -> None:
    if budget > MAX_BUDGET:
        raise ValueError(
            f"num_speculative_tokens is {budget}, but a tree holds at most {MAX_BUDGET} nodes; "
            "most targets are fastest between 15 and 63"
        )


def parse_options(typed: Mapping[str, Any] | None, budget: int) -> TreeOptions:
    """Validate `speculator_options` as the user typed them. Raises a one-line `ValueError`."""
    values = {_option_name(name): value for name, value in (typed or {}).items()}
    try:
        options = TreeOptions(**values)
    except ValidationError as error:
        first = error.errors()[0]
        problem = first["msg"].removeprefix("Value error, ").lower()
        raise ValueError(
            f"speculator_options.{first['loc'][0]} is {first['input']!r}; {problem}"
        ) from None
    if options.max_depth is not None and options.max_depth > budget:
        raise ValueError(
            f"speculator_options.max_depth is {options.max_depth}, but a tree of {budget} nodes "
            f"(num_speculative_tokens) is at most {budget} deep; lower one or raise the other"
        )
    return options


def _option_name(typed: str) -> str:
    name = typed.strip().lower().replace("-", "_")
    known = list(TreeOptions.model_fields)
    if name in known:
        return name
    if name in ("budget", "tree_budget", "num_speculative_tokens"):
        hint = "the budget is num_speculative_tokens, beside speculator_options"
    elif nearest := get_close_matches(name, known, n=1, cutoff=0.5):
        hint = f"did you mean {nearest[0]!r}?"
    else:
        hint = f"the options are {', '.join(known)}"
    raise ValueError(f"speculator_options has no option {typed!r}; {hint}")
