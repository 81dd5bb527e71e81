"""Chooses a layer's attention back end at start-up, and says why."""

from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Literal, get_args

import torch

from vllm_ddtree.ops.attention.checks import check_dtypes
from vllm_ddtree.ops.attention.inputs import AttentionShape
from vllm_ddtree.ops.attention.self_test import find_mismatch
from vllm_ddtree.ops.backend import Backend
from vllm_ddtree.ops.loader import BuildError

_NAMES = {"cuda": "the CUDA op", "cpp": "the C++ kernel"}


@dataclass(frozen=True, slots=True)
class Choice:
    backend: Backend
    reason: str  # one line, for the start-up log
    warning: bool = False


@cache
def select_backend(
    requested: Literal["auto"] | Backend, shape: AttentionShape, device: torch.device
) -> Choice:
    """The back end for layers of `shape`. It may build and run kernels, so call it before capture.

    Raises `ValueError` if `requested` cannot run on `device`, and `RuntimeError` if it names a
    native kernel that does not build or fails its self-test.
    """
    check_dtypes(shape.dtype, shape.cache_dtype)
    _check_possible(requested, device)
    if requested in ("triton", "torch"):
        return Choice(requested, "as requested")
    native: Backend = "cuda" if device.type == "cuda" else "cpp"
    fallback: Backend = "triton" if device.type == "cuda" else "torch"
    module, name = import_module(f"{__package__}.{native}"), _NAMES[native]

    if reason := module.unsupported_reason(shape, device):
        return Choice(fallback, f"{name} does not cover this layer: {reason}")
    try:
        module.load(device)
    except BuildError as error:
        choice = Choice(fallback, f"{name} is unavailable: {error}")
    else:
        mismatch = find_mismatch(native, shape, device)
        if mismatch is None:
            return Choice(native, "it matched the reference in a self-test at this layer's shape")
        choice = Choice(fallback, f"{name} failed its self-test: {mismatch}", warning=True)
    if requested == native:
        raise RuntimeError(
            f"kernels is {native!r}, but {choice.reason}. With 'auto', {fallback} serves instead"
        )
    return choice


def _check_possible(requested: str, device: torch.device) -> None:
    if requested != "auto" and requested not in get_args(Backend):
        raise ValueError(f"kernels is {requested!r}; expected 'auto' or one of {get_args(Backend)}")
    if device.type not in ("cuda", "cpu"):
        raise ValueError(f"the device is {device}; tree attention needs an NVIDIA GPU or a CPU")
    if device.type == "cuda":
        problem = {
            "cpp": "runs only on a CPU",
            "torch": "reads lengths on the host, which stalls a GPU and cannot be graph-captured",
        }.get(requested)
    elif requested == "triton" and not import_module("triton").knobs.runtime.interpret:
        problem = "runs on a CPU only in its slow interpreter, under TRITON_INTERPRET=1"
    else:
        problem = "needs an NVIDIA GPU" if requested == "cuda" else None
    if problem:
        raise ValueError(
            f"kernels is {requested!r}, which {problem}, and the device is {device}; use 'auto'"
        )
