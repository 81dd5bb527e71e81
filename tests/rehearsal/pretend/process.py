"""Runs each job in a fork of one process that has imported vLLM for CUDA."""

import atexit
import gc
from contextlib import nullcontext
from functools import cache

import cloudpickle

from vllm_ddtree._harness.child import Child


def on_gpu(arch, memory, function, *args, **kwargs):
    """`function(*args, **kwargs)`, in a new process on a pretend chip with `memory` bytes."""
    # The job stays packed until the chip is there, since unpacking it imports its modules.
    job = cloudpickle.dumps((function, args, kwargs))
    return cloudpickle.loads(_warm_process().call(_fork, arch, memory, job))


@cache
def _warm_process():
    process = Child(_warm_up, method="spawn")
    atexit.register(process.close)
    return process


def _warm_up():
    from tests.rehearsal.pretend import machine

    machine.install()
    import flashinfer  # noqa: F401
    import vllm.entrypoints.llm
    import vllm.v1.engine.core
    import vllm.v1.worker.gpu.model_runner
    import vllm.v1.worker.gpu_worker  # noqa: F401

    # vLLM's start-up collects garbage many times, and each would walk all of the above.
    gc.freeze()
    gc.unfreeze = lambda: None
    return nullcontext()


def _fork(_, *job):
    with Child(method="fork") as child:
        return child.call(_run, *job)


def _run(_, arch, memory, job):
    from tests.rehearsal.pretend import kernels

    kernels.install(arch, memory)
    function, args, kwargs = cloudpickle.loads(job)
    return cloudpickle.dumps(function(*args, **kwargs))
