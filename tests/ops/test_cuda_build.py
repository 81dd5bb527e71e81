"""The CUDA op through the real nvcc, and the search for one."""

import dataclasses
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import pytest
import torch
import triton

from vllm_ddtree.ops.attention import AttentionShape, cuda, cuda_build
from vllm_ddtree.ops.loader import BuildError

ROOT = Path(__file__).parents[2]
TOOLS = Path(triton.__file__).parent / "backends" / "nvidia" / "bin"
NUM_ATTEND_KERNELS = 16  # 4 tiles x 2 dtypes x (the same or an fp8 cache)
TORCH_CUDA = f"{torch.version.cuda}.1"
GPU = torch.device("cuda", 0)
GQA = AttentionShape(32, 8, 128, 128, False, torch.bfloat16, torch.bfloat16, 16, 32)

# An op registers once in a process, and this one may have loaded it for a real GPU.
LOAD_AND_CALL = """
import sys, torch
from vllm_ddtree.ops.attention import cuda
from vllm_ddtree._harness.attention_cases import make_case

cuda.register(sys.argv[1])
print(torch.ops.vllm_ddtree.tree_attention.default._schema)
case = make_case([(5, 3)], dtype=torch.float16)
tensors = case.query, case.key_cache, case.value_cache, case.outputs()[0]
try:
    cuda.paged_attention(*tensors, case.batch, case.params)
except RuntimeError as error:
    print(error)
cuda.paged_attention(*(t.to("meta") for t in tensors), case.batch, case.params)
print("the fake implementation ran")
"""


def check_library(library, archs):
    log = library.with_suffix(".log").read_text()
    assert "warning" not in log
    frames = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes", log)
    assert frames == [("0", "0", "0")] * (NUM_ATTEND_KERNELS + 2) * len(archs)
    assert "smem" not in log  # all of it is dynamic; the emulator's tests fit that to each chip

    for arch in archs:
        sass = subprocess.check_output(
            [TOOLS / "cuobjdump", "-sass", "-arch", f"sm_{arch}", library],
            env={**os.environ, "NVDISASM_PATH": str(TOOLS)},
            text=True,
        )
        parts = re.split(r"code for sm_(\d+)", sass)  # -arch also lists compatible ones
        sass = "".join(code for name, code in pairwise(parts) if name == str(arch))
        kernels = [text for text in sass.split("Function : ") if text.startswith("_ZN6ddtree6att")]
        assert len(kernels) == NUM_ATTEND_KERNELS, arch
        for text in kernels:
            for instruction in ("HMMA.16816.F32", "LDGSTS.E.BYPASS.128", "LDSM.16.MT88.4"):
                assert instruction in text, (arch, text.split()[0])

    output = subprocess.check_output(
        [sys.executable, "-c", LOAD_AND_CALL, library], cwd=ROOT, text=True
    )
    assert "vllm_ddtree::tree_attention(Tensor query, Tensor key_cache" in output
    assert "query is not on a GPU" in output
    assert "the fake implementation ran" in output


@pytest.mark.slow
def test_the_op_compiles_to_tensor_core_code_and_loads():
    check_library(cuda_build.build([90]), [90])


@pytest.mark.slow
@pytest.mark.extended
def test_every_architecture_compiles_with_the_nvcc_that_vllm_installs(monkeypatch):
    monkeypatch.delenv("CUDA_HOME", raising=False)
    monkeypatch.setattr(cuda_build.shutil, "which", lambda name: None)
    assert "site-packages" in cuda_build.find_nvcc().path.parts
    check_library(cuda_build.build(cuda_build.ARCHS), cuda_build.ARCHS)


@pytest.mark.slow
@pytest.mark.extended
def test_setup_py_builds_the_op_ahead_of_time(tmp_path, monkeypatch):
    subprocess.run(
        [sys.executable, "setup.py", "-q", "egg_info", "-e", tmp_path, "build_py", "-d", tmp_path],
        cwd=ROOT,
        env={**os.environ, "VLLM_DDTREE_BUILD_CUDA": "90"},
        check=True,
    )
    built = cuda_build.build([90]).read_bytes()
    installed = tmp_path / "vllm_ddtree" / "csrc"
    monkeypatch.setattr(cuda_build, "source_dir", lambda: installed)
    assert cuda_build.prebuilt().read_bytes() == built
    (installed / "cuda" / "mask.cuh").write_text("// edited")
    assert cuda_build.prebuilt() is None


@pytest.fixture
def fake_nvcc(tmp_path, monkeypatch):
    """Hides every real nvcc and the cache. Call it to install a script in the place named."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PATH", str(tmp_path / "path" / "bin"))
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    monkeypatch.setattr(cuda, "_registered", False)

    def install(place, version=TORCH_CUDA, build='for last; do :; done; echo "$@" > "$last"'):
        nvcc = tmp_path / place / "bin" / "nvcc"
        nvcc.parent.mkdir(parents=True)
        nvcc.write_text(
            f'#!/bin/sh\n[ "$1" = --version ] && echo V{version} && exit\n'
            f'echo build >> "{tmp_path}/builds"\n{build}\n'
        )
        nvcc.chmod(0o755)
        return nvcc

    return install


def pretend_gpus(monkeypatch, *capabilities):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
    monkeypatch.setattr(
        torch.cuda,
        "get_device_capability",
        lambda device: capabilities[device if isinstance(device, int) else device.index],
    )


def test_the_nvcc_of_torchs_cuda_version_wins(fake_nvcc):
    with pytest.raises(BuildError, match=r"no nvcc .* set CUDA_HOME"):
        cuda_build.find_nvcc()
    old = fake_nvcc("path", "11.5.119")
    assert cuda_build.find_nvcc().path == old
    bundled = fake_nvcc("nvidia/cu13")
    assert cuda_build.find_nvcc().path == bundled
    home = fake_nvcc("home")
    assert cuda_build.find_nvcc().path == home


def test_eight_ranks_share_one_build(fake_nvcc, tmp_path):
    fake_nvcc("path")
    with ThreadPoolExecutor(8) as ranks:
        (library,) = set(ranks.map(cuda_build.build, [[90]] * 8))
    assert (tmp_path / "builds").read_text() == "build\n"
    assert cuda_build.build([80]) != library


def test_one_library_is_built_for_all_the_gpus_in_sight(fake_nvcc, monkeypatch):
    fake_nvcc("path")
    pretend_gpus(monkeypatch, (12, 0), (7, 5), (8, 6))
    loaded = []
    monkeypatch.setattr(cuda, "register", loaded.append)
    monkeypatch.setattr(cuda_build, "prebuilt", lambda: None)
    cuda.load(GPU)
    assert "-code=sm_86,sm_120,compute_80" in loaded[0].read_text().split()


@pytest.mark.parametrize(
    ("script", "message"),
    [({"build": "exit 1"}, "nvcc failed; its output is in"), ({}, "cannot load")],
)
def test_a_failed_build_or_load_is_one_line(fake_nvcc, monkeypatch, script, message):
    fake_nvcc("path", **script)
    pretend_gpus(monkeypatch, (9, 0))
    monkeypatch.setattr(cuda_build, "prebuilt", lambda: None)
    with pytest.raises(BuildError, match=message) as caught:
        cuda.load(GPU)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("text", ["1", "9.0", "sm_90", "90,", "75"])
def test_a_bad_list_of_architectures_is_refused(text):
    with pytest.raises(ValueError, match="such as '90,100'"):
        cuda_build.parse_archs(text)


@pytest.mark.parametrize(
    ("changes", "capability", "reason"),
    [
        ({}, (8, 0), None),
        ({"head_size": 64, "value_size": 64, "has_sinks": True}, (12, 0), None),
        ({"head_size": 576, "value_size": 512, "shared_kv": True}, (9, 0), None),
        ({"cache_dtype": torch.float8_e5m2}, (8, 6), None),
        ({}, (7, 5), "the GPU is sm_75"),
        ({"head_size": 256, "value_size": 256}, (9, 0), "not GQA with 256 / 256"),
        ({"head_size": 576, "value_size": 512}, (9, 0), "not GQA with 576 / 512"),
        ({"dtype": torch.float32}, (9, 0), "not torch.float32"),
        ({"cache_dtype": torch.float16}, (9, 0), "not torch.float16"),
    ],
)
def test_what_the_op_does_not_cover_is_named(monkeypatch, changes, capability, reason):
    pretend_gpus(monkeypatch, capability)
    found = cuda.unsupported_reason(dataclasses.replace(GQA, **changes), GPU)
    assert found is None if reason is None else reason in found
