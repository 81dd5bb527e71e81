"""Every Triton kernel compiles for, and fits on, each supported GPU. None of this needs one."""

import ast

import pytest

from tests.triton_compile import CHIPS, ROOT, launches

pytestmark = pytest.mark.slow


def triton_functions():
    """The full name of every `@triton.jit` function in the sources."""
    for folder, package in (("vllm_ddtree", ()), ("model_executor", ("vllm_ddtree",))):
        for path in (ROOT / folder).rglob("*.py"):
            parts = path.relative_to(ROOT).with_suffix("").parts
            module = ".".join((*package, *parts)).removesuffix(".__init__")
            for node in ast.walk(ast.parse(path.read_text())):
                decorators = map(ast.unparse, getattr(node, "decorator_list", ()))
                if any(text.startswith(("triton.jit", "jit")) for text in decorators):
                    yield f"{module}.{node.name}"


@pytest.fixture(scope="module")
def variants():
    return launches(90, dry=True)


def test_every_kernel_has_a_case(variants):
    written = set(triton_functions())
    reached = {name for variant in variants for name in variant["functions"]}
    assert written
    assert not written - reached, "add a case to tests/triton_cases"


def test_nothing_compiles_after_warm_up(variants):
    assert not [(variant["case"], variant["kernel"]) for variant in variants if variant["late"]]


@pytest.mark.parametrize(
    "arch", [pytest.param(arch, marks=[] if arch == 90 else pytest.mark.extended) for arch in CHIPS]
)
def test_kernels_fit_the_chip(arch):
    compiled = launches(arch)
    assert not [kernel for kernel in compiled if kernel["shared"] > CHIPS[arch][0] * 1024]
    assert not [kernel for kernel in compiled if kernel["spilled"] > kernel["allowed_spill"]]
    halves = [
        kernel
        for kernel in compiled
        if kernel["kernel"] == "attention_kernel" and "float32" not in kernel["case"]
    ]
    assert halves
    assert all(kernel["tensor_cores"] and kernel["async_copies"] for kernel in halves)
