"""Loads the C++ host kernels of `csrc/host/`, which have a plain C interface."""

import ctypes
import os
import shutil
import sys
from functools import cache

import torch

from vllm_ddtree.ops.loader import BuildError, build_library, source_dir

_AVX2 = ("-mavx2", "-mfma", "-mf16c")
_AVX512 = (*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl")


def isa_flags() -> tuple[str, ...]:
    """The widest instructions that torch uses here, which `ATEN_CPU_CAPABILITY` can lower."""
    capability = torch.backends.cpu.get_cpu_capability()
    if capability == "AVX512":
        return (*_AVX512, "-mavx512bf16") if torch.cpu._is_avx512_bf16_supported() else _AVX512
    return _AVX2 if capability == "AVX2" else ()


@cache
def load(name: str) -> ctypes.CDLL:
    """Build `csrc/host/<name>.cpp` for this CPU if need be, and load it. Raises `BuildError`."""
    wanted = os.environ.get("CXX", "c++")
    compiler = shutil.which(wanted)
    if compiler is None:
        raise BuildError(f"no C++ compiler: {wanted!r} is not on PATH; install g++ or set CXX")
    folder = source_dir() / "host"
    source = folder / f"{name}.cpp"
    flags = ["-std=c++17", "-O3", "-shared", "-fPIC", "-fopenmp", *isa_flags()]
    inputs = [source, *folder.glob("*.h")]
    library = build_library(name, [compiler, *flags, str(source)], inputs, key=sys.platform)
    try:
        return ctypes.CDLL(str(library))
    except OSError as error:
        raise BuildError(f"cannot load {library}: {error}") from error
