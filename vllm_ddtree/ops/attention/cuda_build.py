"""Builds the CUDA op's library with nvcc, at first use or for a wheel."""

import hashlib
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from vllm_ddtree.ops.loader import BuildError, build_library, source_dir

ARCHS = (80, 86, 89, 90, 100, 103, 120)
_STABLE_ABI = "0x020b000000000000"  # torch 2.11: the library loads in that and later releases


@dataclass(frozen=True, slots=True)
class Nvcc:
    path: Path
    version: str


def find_nvcc() -> Nvcc:
    """The first nvcc of torch's CUDA major version, which the driver is known to run, or else
    the first of any. Raises `BuildError`."""
    found = []
    for path in _nvcc_candidates():
        try:
            result = subprocess.run([path, "--version"], capture_output=True, text=True)
        except OSError:
            continue
        if match := re.search(r"\bV(\d+)\.[\d.]+", result.stdout):
            found.append(Nvcc(path, match[0][1:]))
            if match[1] == (torch.version.cuda or "").split(".")[0]:
                return found[-1]
    if not found:
        raise BuildError(
            "no nvcc in CUDA_HOME, on PATH or in site-packages/nvidia; "
            "install the CUDA toolkit or set CUDA_HOME"
        )
    return found[0]


def build(archs: Iterable[int]) -> Path:
    """The cached library for `archs`, such as 90 for sm_90. Raises `BuildError`."""
    nvcc, folder = find_nvcc(), source_dir() / "cuda"
    torch_lib = Path(torch.__file__).parent / "lib"
    # The kernels use nothing newer than sm_80, so one PTX serves all. It is kept in the library
    # for the driver to compile, should a prebuilt one meet another chip.
    code = ",".join([*(f"sm_{arch}" for arch in sorted(set(archs))), "compute_80"])
    command = [
        str(nvcc.path),
        *("-O3", "-shared", "-Xcompiler=-fPIC,-fvisibility=hidden"),
        *("-arch=compute_80", f"-code={code}", "-Xptxas=-v", *binding_flags()),
        *(str(folder / name) for name in ("tree_attention.cu", "binding.cpp")),
        f"-L{nvcc.path.parents[1] / 'lib'}",  # pip's nvcc looks only in lib64, which it lacks
        *(f"-L{torch_lib}", "-ltorch_cpu", "-ltorch_cuda"),
    ]
    return build_library("tree_attention", command, sources(), key=nvcc.version)


def parse_archs(text: str) -> tuple[int, ...]:
    if text == "all":
        return ARCHS
    words = [word.strip() for word in text.split(",")]
    if not all(word.isdecimal() and int(word) >= ARCHS[0] for word in words):
        raise ValueError(f"got {text!r}; expected 'all', or a list from 80 up, such as '90,100'")
    return tuple(map(int, words))


def binding_flags() -> list[str]:
    include = Path(torch.__file__).parent / "include"
    return ["-std=c++20", "-DUSE_CUDA", f"-DTORCH_TARGET_VERSION={_STABLE_ABI}", f"-I{include}"]


def sources() -> list[Path]:
    folder = source_dir() / "cuda"
    return sorted(path for path in folder.iterdir() if path.suffix in (".cu", ".cuh", ".cpp", ".h"))


def prebuilt_name() -> str:
    """A prebuilt library's file name. It follows the sources, so a stale one is never loaded."""
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources()))
    return f"tree_attention-{digest.hexdigest()[:16]}.so"


def prebuilt() -> Path | None:
    library = source_dir() / "cuda" / prebuilt_name()
    return library if library.exists() else None


def _nvcc_candidates() -> Iterator[Path]:
    if home := os.environ.get("CUDA_HOME"):
        yield Path(home, "bin", "nvcc")
    if on_path := shutil.which("nvcc"):
        yield Path(on_path).resolve()
    for folder in sys.path:  # vLLM's dependencies bring one
        yield from sorted(Path(folder).glob("nvidia/cu[0-9]*/bin/nvcc"))
