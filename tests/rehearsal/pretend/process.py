"""Runs each job in a fork of one process that has imported vLLM for CUDA."""

import atexit
import gc
import multiprocessing
import os
import subprocess
import sys
import traceback
from functools import cache
from multiprocessing.connection import Connection
from pathlib import Path

import cloudpickle


class RehearsalError(Exception):
    """Raised on the pretend GPU. The message holds the traceback."""


def on_gpu(arch, memory, function, *args, **kwargs):
    """`function(*args, **kwargs)`, in a new process on a pretend chip with `memory` bytes."""
    pipe = _server()
    pipe.send_bytes(cloudpickle.dumps((arch, memory, cloudpickle.dumps((function, args, kwargs)))))
    succeeded, result = cloudpickle.loads(pipe.recv_bytes())
    if not succeeded:
        raise RehearsalError(result)
    return result


@cache
def _server():
    ours, theirs = multiprocessing.Pipe()
    command = [sys.executable, "-m", __name__, str(theirs.fileno())]
    server = subprocess.Popen(command, cwd=Path(__file__).parents[3], pass_fds=[theirs.fileno()])
    theirs.close()
    atexit.register(server.kill)
    return ours


def warm_up():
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


def run(message):
    try:
        from tests.rehearsal.pretend import kernels

        arch, memory, job = cloudpickle.loads(message)
        kernels.install(arch, memory)
        function, args, kwargs = cloudpickle.loads(job)
        return cloudpickle.dumps((True, function(*args, **kwargs)))
    except BaseException:
        return cloudpickle.dumps((False, traceback.format_exc()))


def serve(pipe):
    while True:
        try:
            message = pipe.recv_bytes()
        except EOFError:
            return
        if (child := os.fork()) == 0:
            pipe.send_bytes(run(message))
            os._exit(0)
        if status := os.waitpid(child, 0)[1]:
            pipe.send_bytes(cloudpickle.dumps((False, f"the job died with status {status}")))


if __name__ == "__main__":
    warm_up()
    serve(Connection(int(sys.argv[1])))
