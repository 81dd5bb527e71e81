"""The worker for GPUs. Its `ddtree_` methods are called through `collective_rpc`."""

from typing import Any

from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu_worker import Worker

from vllm_ddtree.spec_decode.runner import TreeRunner
from vllm_ddtree.spec_decode.trace import Trace


class TreeWorker(Worker):
    def _make_model_runner(self) -> GPUModelRunner:
        if self.vllm_config.is_mm_encoder_only:
            return super()._make_model_runner()
        return TreeRunner(self.vllm_config, self.device)

    def extend_kv_cache(self, num_blocks: int) -> None:
        super().extend_kv_cache(num_blocks)
        if isinstance(self.model_runner, TreeRunner):
            self.model_runner.compactor.follow_caches()

    def ddtree_trace(self, on: bool) -> list[dict[str, Any]]:
        """Start or stop tracing, and return the `TracedStep`s since the last call.

        Only the ranks that send the engine its output have any.
        """
        runner = self.model_runner
        steps = runner.trace.take() if runner.trace else []
        runner.trace = (runner.trace or Trace()) if on else None
        return steps
