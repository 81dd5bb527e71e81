"""CUDA graphs for growing trees, where that is not part of a drafter's own."""

from collections.abc import Callable
from typing import Any

from vllm.config import CUDAGraphMode
from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager

from vllm_ddtree.spec_decode.propose.proposer import TreeProposer


class GrowsInOwnGraph(TreeProposer):
    # vLLM finds it among the attributes, to drop its graphs after it has measured their memory.
    growth_cudagraph_manager: CudaGraphManager | None = None

    def grow(self, num_reqs: int) -> None:
        """Call `write_trees`, on persistent buffers alone. Padding has the slot -1."""
        raise NotImplementedError

    def plan_growth(self, mode: CUDAGraphMode) -> None:
        is_full = mode.decode_mode() == CUDAGraphMode.FULL
        self.growth_cudagraph_manager = CudaGraphManager(
            self.engine_config,
            self.device,
            CUDAGraphMode.FULL_DECODE_ONLY if is_full else CUDAGraphMode.NONE,
            {1: self.engine_config.scheduler_config.max_num_seqs},
        )

    def capture_growth(self) -> None:
        def for_batch(batch: Any) -> Callable[[CUDAGraphMode], None]:
            return lambda _: self.grow(batch.num_reqs)

        assert self.growth_cudagraph_manager is not None
        self.growth_cudagraph_manager.capture(for_batch, "Capturing CUDA graphs for growing trees")

    def run_growth(self, num_reqs: int) -> None:
        manager = self.growth_cudagraph_manager
        if manager and (batch := manager.dispatch(num_reqs, num_reqs, 1, 0)) in manager.graphs:
            manager.run_fullgraph(batch)
        else:
            self.grow(num_reqs)
