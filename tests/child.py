"""Run one function in a process of its own, forked from the engines' warm one."""

import gc
import multiprocessing
import os
import traceback

import cloudpickle

from tests.engines import EngineError, warm_context


def _call(pipe, environment, payload):
    gc.freeze()  # or each of vLLM's collections, in every rank, walks all that was imported
    os.environ.clear()
    os.environ.update(environment)
    try:
        from vllm.model_executor.models import registry

        # On an empty cache vLLM would import itself afresh to inspect each model class.
        registry._run_in_subprocess = lambda inspect: inspect()
        function, args, kwargs = cloudpickle.loads(payload)
        pipe.send_bytes(cloudpickle.dumps((True, function(*args, **kwargs))))
    except BaseException:
        pipe.send_bytes(cloudpickle.dumps((False, traceback.format_exc())))


def in_child(function, *args, **kwargs):
    ours, theirs = multiprocessing.Pipe(duplex=False)
    payload = cloudpickle.dumps((function, args, kwargs))
    process = warm_context().Process(target=_call, args=(theirs, dict(os.environ), payload))
    process.start()
    theirs.close()
    try:
        succeeded, result = cloudpickle.loads(ours.recv_bytes())
        process.join(30)
    finally:
        process.kill()
    if not succeeded:
        raise EngineError(result)
    return result
