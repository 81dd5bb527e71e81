"""Loads the C++ host kernels of `csrc/host/`, which have a plain C interface."""

import ctypes
import os
import shutil
import struct
import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from vllm_ddtree.ops.loader import BuildError, build_library, source_dir

FLAGS = ("-std=c++17", "-O3", "-shared", "-fPIC", "-fopenmp")
_AVX2 = ("-mavx2", "-mfma", "-mf16c")
_AVX512 = (*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl")

# `Dtype` in csrc/host/simd.h.
DTYPE_CODES = {
    torch.bool: 0x01,
    torch.int32: 0x04,
    torch.int64: 0x08,
    torch.uint64: 0x08,
    torch.float8_e4m3fn: 0x11,
    torch.float8_e5m2: 0x21,
    torch.float16: 0x12,
    torch.bfloat16: 0x22,
    torch.float32: 0x14,
}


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
    flags = [*FLAGS, *isa_flags()]
    inputs = [source, *folder.glob("*.h")]
    library = build_library(name, [compiler, *flags, str(source)], inputs, key=sys.platform)
    try:
        return ctypes.CDLL(str(library))
    except OSError as error:
        raise BuildError(f"cannot load {library}: {error}") from error


@cache
def kernel(library: str, name: str) -> Callable[[bytes], int]:
    """A function whose one argument is a struct, as `pack` makes it."""
    function = load(library)[name]
    function.restype = ctypes.c_int64
    return function


def pack(*fields: Any) -> bytes:
    """Lay out a struct of `Int`, `double` and `Tensor` fields. Structs concatenate with `+`.

    A tensor becomes its address, so the caller keeps it alive. None is a null `Tensor`.
    """
    words: list[int] = []
    for field in fields:
        kind = type(field)
        if kind is int:
            words.append(field)
        elif field is None:
            words += (0, 0)
        elif kind is float:
            words += struct.unpack("q", struct.pack("d", field))
        elif isinstance(field, torch.Tensor):
            words += (field.data_ptr(), DTYPE_CODES[field.dtype])
        else:
            words.append(int(field))
    return struct.pack(f"{len(words)}q", *words)
