"""What the engines will run on, found without importing torch."""

import ctypes
import os
import platform
import re
from contextlib import suppress
from pathlib import Path

from vllm_ddtree.cli.display import notice
from vllm_ddtree.cli.errors import CommandError
from vllm_ddtree.plugin import PLATFORM_VARIABLE, host_platform


def on_host() -> bool:
    try:
        return host_platform() is not None
    except ValueError as error:
        raise CommandError(error) from None


def choose_platform() -> None:
    """Pick the host platform, for the processes started from here on, if there is no GPU."""
    if on_host():
        notice(f"Running on the CPU ({cpu_name()}), as {PLATFORM_VARIABLE} asks.")
    elif not has_gpu():
        os.environ[PLATFORM_VARIABLE] = "cpu"
        notice(f"No GPU found, so running on the CPU ({cpu_name()}).")


def has_gpu() -> bool:
    """Asks the driver, which honours CUDA_VISIBLE_DEVICES."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    count = ctypes.c_int()
    failed = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    return not failed and count.value > 0


def cpu_name() -> str:
    name = platform.processor() or platform.machine()
    with suppress(OSError):
        if found := re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.M):
            name = found[1].strip()
    cores = len(os.sched_getaffinity(0))
    return f"{name}, {cores} {'core' if cores == 1 else 'cores'}"
