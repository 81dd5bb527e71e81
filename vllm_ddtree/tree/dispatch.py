"""Finds the module that holds one back end of a tree op."""

from functools import cache
from importlib import import_module
from types import ModuleType

from vllm_ddtree.ops.backend import Backend

# Only attention has CUDA sources; Triton serves the rest on a GPU.
_MODULES = {"cuda": "triton", "triton": "triton", "cpp": "cpp", "torch": "reference"}


@cache
def backend_module(package: str, backend: Backend) -> ModuleType:
    if backend not in _MODULES:
        raise ValueError(f"unknown back end {backend!r}; choose one of {', '.join(_MODULES)}")
    return import_module(f"{package}.{_MODULES[backend]}")
