"""CUDA graphs for the host platform: a capture records each op on its buffers, and no Python."""

from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


class Recording(TorchDispatchMode):
    """It keeps every buffer that it saw alive, as a graph's memory pool does."""

    active = None
    num_replays = 0

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "vllm":  # Python, of which a graph holds only the kernels
            with self:
                return func.redispatch(_CPU, *args, **(kwargs or {}))
        result = func(*args, **(kwargs or {}))
        if func._can_decompose() or not func.is_view:
            self.calls.append((func, args, kwargs or {}, result))
        return result

    def replay(self):
        Recording.num_replays += 1
        for function, args, kwargs, buffers in self.calls:
            results = function(*args, **kwargs)
            for buffer, result in zip(tree_leaves(buffers), tree_leaves(results), strict=False):
                if isinstance(buffer, torch.Tensor) and buffer.data_ptr() != result.data_ptr():
                    buffer.copy_(result)


def _recorded(launch):
    """A kernel that torch does not see: Triton's, or one in C++."""

    def launch_and_record(*args, **kwargs):
        if Recording.active is None:
            return launch(*args, **kwargs)
        Recording.active.calls.append((launch, args, kwargs, ()))
        with _disable_current_modes():
            return launch(*args, **kwargs)

    return launch_and_record


class _Library:
    def __init__(self, library):
        self._library = library

    def __getitem__(self, name):
        return _Function(self._library[name])

    __getattr__ = __getitem__


class _Function:
    def __init__(self, function):
        vars(self).update(function=function, launch=_recorded(function))

    def __setattr__(self, name, value):
        setattr(self.function, name, value)

    def __call__(self, *args):
        return self.launch(*args)


@contextmanager
def _capture(recording, *args, **kwargs):
    Recording.active = recording
    try:
        with recording:
            yield
    finally:
        Recording.active = None


def install():
    """In an engine's process, before it starts."""
    from functools import cache

    from triton.runtime.interpreter import InterpretedFunction
    from vllm.platforms import current_platform
    from vllm.v1.attention.backend import AttentionCGSupport

    from vllm_ddtree.host import block
    from vllm_ddtree.host.attention import HostAttentionBackend
    from vllm_ddtree.ops import native

    platform = type(current_platform)
    platform.support_static_graph_mode = classmethod(lambda cls: True)
    platform.get_global_graph_pool = lambda self: (0, 1)
    HostAttentionBackend.get_builder_cls()._cudagraph_support = AttentionCGSupport.ALWAYS
    torch.cuda.CUDAGraph, torch.cuda.graph = Recording, _capture
    InterpretedFunction.run = _recorded(InterpretedFunction.run)
    # A recorded kernel holds a workspace's addresses, long after the host has let go of it.
    make, workspaces = block._Workspace, []
    block._Workspace = lambda *parts: workspaces.append(make(*parts)) or workspaces[-1]
    load = native.load
    native.load = cache(lambda name: _Library(load(name)))
    native.kernel.cache_clear()


def capture(llm):
    """vLLM's own capture of the target and the drafter. The host's worker skips it."""
    from tests.engines import runner_of

    runner = runner_of(llm)
    release(llm)
    runner.capture_model()


def release(llm):
    from tests.engines import runner_of

    runner = runner_of(llm)
    for name, part in (*vars(runner).items(), *vars(runner.speculator).items()):
        if name.endswith("cudagraph_manager"):
            part.release_graphs()
