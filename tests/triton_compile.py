"""Compiles the package's Triton kernels for a GPU that is not there.

    python -m tests.triton_compile ARCH [WORD ...]     # only the cases with a WORD in their name

A case is a function `launch_*` in a module of tests/triton_cases. It calls real launchers on CPU
tensors. A stand-in for Triton's driver lets each launch compile and load, and then runs nothing.
A case that is a generator yields once it has warmed up; no later launch may need a new variant.
`case.allowed_spill = {arch: bytes}` excuses a known spill.
"""

import argparse
import json
import os
import pkgutil
import re
import subprocess
import sys
import tempfile
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

ROOT = Path(__file__).parents[1]
# Architecture: KiB of shared memory that a block may use, and the SMs of a typical chip.
CHIPS = {
    80: (163, 108),
    86: (99, 84),
    89: (99, 142),
    90: (227, 132),
    100: (227, 148),
    103: (227, 160),
    120: (99, 188),
}


def launches(arch, *words, dry=False):
    """One record for each kernel variant, from a process that has no interpreter."""
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.triton_compile", str(arch), *words]
    command += ["--dry"] if dry else []
    result = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    return [json.loads(line) for line in result.stdout.splitlines() if line.startswith("{")]


def install_driver(arch):
    import triton
    from triton.backends.compiler import GPUTarget

    kib, num_sms = CHIPS[arch]
    # Triton itself refuses to load a kernel that needs more shared or tensor memory than this.
    properties = {"max_shared_mem": kib * 1024, "multiprocessor_count": num_sms}
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", arch, 32),
        launcher_cls=lambda source, metadata: lambda *arguments: None,
        utils=SimpleNamespace(
            get_device_properties=lambda device: properties,
            load_binary=lambda *arguments: (None, None, 0, 0, 1024),
        ),
    )
    triton.runtime.driver.set_active(driver)


def resources(kernel):
    import triton

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.check_output(command, text=True)
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    return {
        "shared": kernel.metadata.shared,
        "registers": int(registers),
        "spilled": int(stack),
        "tensor_cores": "mma" in kernel.asm["ptx"],
        "async_copies": "cp.async" in kernel.asm["ptx"],
    }


def reachable(function):
    """The full names of a kernel and of the Triton functions that it calls."""
    from triton import JITFunction

    found, pending = set(), [function]
    while pending:
        function = pending.pop()
        name = f"{function.fn.__module__}.{function.fn.__name__}"
        if name not in found:
            found.add(name)
            used = (function.fn.__globals__.get(name) for name in function.fn.__code__.co_names)
            pending += [value for value in used if isinstance(value, JITFunction)]
    return sorted(found)


def record(cases, arch, dry):
    """Run the cases and print a line for each new variant."""
    import triton

    run, seen, state = triton.JITFunction.run, set(), {}

    def on_miss(*, fn, key, **_):
        if (fn.jit_function, key) not in seen:
            seen.add((fn.jit_function, key))
            state["new"] = True
        return dry  # True skips compilation.

    def run_and_report(function, *arguments, **options):
        state["new"] = False
        kernel = run(function, *arguments, **options)
        if state.pop("new"):
            facts = {"functions": reachable(function)} if dry else resources(kernel)
            print(json.dumps({**state, "kernel": function.fn.__name__, **facts}), flush=True)
        return kernel

    triton.knobs.runtime.jit_cache_hook = on_miss
    triton.JITFunction.run = run_and_report
    for name, case in cases:
        allowed_spill = getattr(case, "allowed_spill", {}).get(arch, 0)
        state.update(case=name, late=False, allowed_spill=allowed_spill)
        for _ in case() or ():
            state["late"] = True


def find_cases(words):
    for found in pkgutil.iter_modules([str(ROOT / "tests" / "triton_cases")]):
        for name, case in vars(import_module(f"tests.triton_cases.{found.name}")).items():
            full_name = f"{found.name}.{name}"
            if name.startswith("launch_") and (not words or any(w in full_name for w in words)):
                yield full_name, case


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("arch", type=int, choices=CHIPS)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--dry", action="store_true", help="list the variants; compile nothing")
    arguments = parser.parse_args()
    install_driver(arguments.arch)
    record(find_cases(arguments.words), arguments.arch, arguments.dry)
