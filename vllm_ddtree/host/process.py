"""Process-wide settings of the host platform: Triton's interpreter, forking, memory and threads."""

import ctypes
import os
import sys
from functools import cache

import torch

_OMP_PAUSE_HARD = 2
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def interpret_triton() -> None:
    """Make Triton run kernels in its interpreter, here and in child processes."""
    too_late = "triton.language" in sys.modules and os.environ.get("TRITON_INTERPRET") != "1"
    os.environ["TRITON_INTERPRET"] = "1"
    # vLLM keeps Triton without a driver only if this is empty.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if too_late:
        _interpret_triton_library()


def _interpret_triton_library() -> None:
    """`tl.max` and the like were bound to the compiler when Triton was imported."""
    import triton.language as tl
    from triton.runtime.interpreter import InterpretedFunction
    from triton.runtime.jit import JITFunction

    interpreted = cache(InterpretedFunction)
    for name, module in list(sys.modules.items()):
        if name.startswith("triton.language"):
            for attribute, value in list(vars(module).items()):
                if isinstance(value, JITFunction):
                    setattr(module, attribute, interpreted(value.fn))
    for attribute, value in list(vars(tl.tensor).items()):
        if isinstance(value, JITFunction):
            function = interpreted(value.fn)
            setattr(tl.tensor, attribute, lambda *args, _f=function, **kw: _f(*args, **kw))


@cache
def answer_capability_queries() -> None:
    """vLLM's Triton attention asks CUDA about its tensors' device, only to size a launch."""
    ask_cuda = torch.cuda.get_device_capability
    cpu = torch.device("cpu")
    torch.cuda.get_device_capability = lambda device=None: (
        (9, 0) if device == cpu else ask_cuda(device)
    )


@cache
def make_fork_safe() -> None:
    """A child that inherits GNU OpenMP's thread pool hangs, so end the pool before each fork."""
    try:
        pause = ctypes.CDLL(torch._C.__file__).omp_pause_resource_all
    except AttributeError:
        os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    else:
        os.register_at_fork(before=lambda: pause(_OMP_PAUSE_HARD))


def keep_freed_memory() -> None:
    """glibc would hand each step's logits back to the system, and fault them in again."""
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt is not None:
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 256 << 20)


def num_threads(num_local_ranks: int) -> int:
    """The user's `OMP_NUM_THREADS`, or else this rank's share of the cores."""
    from vllm.utils.torch_utils import OMP_NUM_THREADS_SET_BY_VLLM, available_cpu_count

    wanted = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if wanted.isdigit() and int(wanted) and os.environ.get(OMP_NUM_THREADS_SET_BY_VLLM) != "1":
        return int(wanted)
    return max(1, available_cpu_count() // num_local_ranks)
