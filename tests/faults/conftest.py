"""The few engines over the miniature Qwen3 that this folder's tests share."""

from functools import cache

import pytest

from tests.faults import rigs


@pytest.fixture(scope="package")
def rig():
    """`rig(name)` starts an engine of `rigs.py` at its first use."""
    started = []

    @cache
    def start(name):
        started.append(getattr(rigs, name)())
        return started[-1]

    yield start
    for engine in started:
        engine.close()


@pytest.fixture
def plain(rig):
    return rig("plain")


@pytest.fixture
def roomy(rig):
    return rig("roomy")
