"""The `ddtree` speculative method inside vLLM.

Every process with a `ddtree` config imports this package, so its two classes load on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm_ddtree.spec_decode.scheduler import TreeScheduler
    from vllm_ddtree.spec_decode.worker import TreeWorker

__all__ = ["TreeScheduler", "TreeWorker"]

_MODULES = {"TreeScheduler": "scheduler", "TreeWorker": "worker"}


def __getattr__(name: str) -> type:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
