"""Lets a measurement stand in for an attribute of a running engine."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def shadow(owner: object, name: str, value: Any) -> Iterator[None]:
    own = {name: vars(owner)[name]} if name in vars(owner) else {}
    vars(owner)[name] = value
    try:
        yield
    finally:
        del vars(owner)[name]
        vars(owner).update(own)
