"""Runs the CUDA op on the CPU: its own `.cu` source, binding and Python launcher, under
AddressSanitizer. Only the headers in `twins/` differ from the real build."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

from tests.ops.emulator.build import runtime_library

# New memory is NaN, so a kernel that reads a workspace before writing it fails.
_ASAN_OPTIONS = (
    "detect_leaks=0:detect_stack_use_after_return=0:detect_odr_violation=0:"
    "alloc_dealloc_mismatch=0:malloc_fill_byte=255:max_malloc_fill_size=1073741824:"
    "quarantine_size_mb=8:malloc_context_size=0:symbolize=0"
)


class KernelFault(AssertionError):
    """A job died: of a sanitizer's report, a signal or a fault of the SIMT machine."""


class Emulator:
    """A sanitized Python that imports torch once, and forks for each job."""

    def __init__(self):
        preload = [runtime_library(name) for name in ("libasan.so", "libstdc++.so")]
        self._server = subprocess.Popen(
            [sys.executable, "-m", "tests.ops.emulator.server"],
            cwd=Path(__file__).parents[3],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={
                **os.environ,
                "LD_PRELOAD": " ".join(preload),
                "ASAN_OPTIONS": _ASAN_OPTIONS,
                "CUDA_VISIBLE_DEVICES": "",
                "OMP_NUM_THREADS": "1",
            },
        )

    def run(self, library, function, *args, **kwargs):
        """Call `function(Gpu(library), ...)` in a new process, and pass on its result or error."""
        pickle.dump((library, function, args, kwargs), self._server.stdin)
        self._server.stdin.flush()
        outcome, value = pickle.load(self._server.stdout)
        if outcome == "died":
            raise KernelFault(value)
        if outcome == "raised":
            raise value
        return value

    def close(self):
        self._server.communicate()
