"""vLLM's GPU worker, on a CPU."""

# It turns streams and events into no-ops, so it must precede the runner's import.
import vllm.v1.worker.cpu.shm  # noqa: F401

# isort: split
import gc
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from typing import Any

import psutil
import torch
from vllm.config import CompilationMode, set_current_vllm_config
from vllm.platforms import current_platform
from vllm.utils.gc_utils import freeze_gc_heap
from vllm.utils.mem_constants import GiB_bytes
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.worker.gpu import buffer_utils
from vllm.v1.worker.gpu_worker import Worker, init_worker_distributed_environment
from vllm.v1.worker.worker_base import CompilationTimes

from vllm_ddtree.host import custom_ops, events, kernels, model, process, recurrent, trial
from vllm_ddtree.host.backend import host_backend

DEFAULT_KV_CACHE_BYTES = GiB_bytes


class HostWorker(Worker):
    def init_device(self) -> None:
        self.device = torch.device("cpu")
        self._set_threads()
        process.keep_freed_memory()
        buffer_utils.is_uva_available = lambda: True  # the device's memory is the host's
        events.install()
        custom_ops.register()
        kernels.install(host_backend())
        if self.model_config.is_moe:
            import vllm_ddtree.host.moe  # noqa: F401
        if self.compilation_config.mode == CompilationMode.NONE:
            # vLLM traces its router and its sharded embedding regardless, which takes seconds.
            torch.compiler.set_stance("force_eager")
        init_worker_distributed_environment(
            self.vllm_config,
            self.rank,
            self.distributed_init_method,
            self.local_rank,
            current_platform.dist_backend,
        )
        set_random_seed(self.model_config.seed)
        gc.freeze()  # loading collects garbage several times, and need not walk every import
        self._init_workspace_and_model_runner()

    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        with trial.explain_missing_kernels(self.model_config):
            super().load_model(load_dummy_weights=load_dummy_weights)
        recurrent.take_over(self.get_model())
        for loaded in filter(None, (self.get_model(), self.get_draft_model())):
            if type(loaded).__module__.startswith("vllm.models.kimi_k3."):
                import_module("vllm_ddtree.host.kimi_linear").take_over(loaded)
        self._set_threads()  # vLLM has just cut them to one, as suits a GPU
        self._accelerate()

    def reload_weights(self, *args: Any, **kwargs: Any) -> None:
        super().reload_weights(*args, **kwargs)
        self._accelerate()

    def determine_available_memory(self) -> int:
        """The user's size, or else a modest one that holds two requests of full length."""
        if self.cache_config.kv_cache_memory_bytes:
            return self.cache_config.kv_cache_memory_bytes
        layers = self.get_kv_cache_layer_configs().values()
        needed = 2 * sum(layer.max_memory_usage_bytes(self.vllm_config) for layer in layers)
        share = psutil.virtual_memory().available // (2 * self._num_local_ranks())
        return min(max(DEFAULT_KV_CACHE_BYTES, needed), share)

    def compile_or_warm_up_model(self) -> CompilationTimes:
        if self.compilation_config.mode != CompilationMode.NONE:
            with set_current_vllm_config(self.vllm_config):
                self.model_runner._dummy_run(self.scheduler_config.max_num_seqs, skip_eplb=True)
        trial.run_trial(self)
        set_random_seed(self.model_config.seed, self.parallel_config.data_parallel_index)
        freeze_gc_heap()
        return CompilationTimes(
            language_model=self.compilation_config.compilation_time,
            encoder=self.compilation_config.encoder_compilation_time,
        )

    def _maybe_get_memory_pool_context(self, tag: str) -> AbstractContextManager:
        return nullcontext()

    def _accelerate(self) -> None:
        if self.compilation_config.mode != CompilationMode.NONE:
            return  # the compiler traces the stock layers
        config = self.vllm_config
        model.accelerate(
            filter(None, (self.get_model(), self.get_draft_model())),
            host_backend(),
            # These hook into the calls that a fused block skips.
            fuse_blocks=config.lora_config is None and config.kv_transfer_config is None,
        )

    def _num_local_ranks(self) -> int:
        parallel = self.parallel_config
        return parallel.local_world_size * max(1, parallel.data_parallel_size_local)

    def _set_threads(self) -> None:
        torch.set_num_threads(process.num_threads(self._num_local_ranks()))
