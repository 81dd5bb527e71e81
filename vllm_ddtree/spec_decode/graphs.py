"""Which tree batches get a full CUDA graph."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.config import VllmConfig

# Past about a thousand rows a step is bound by compute, where trees lose and launches are hidden.
_MIN_GRAPH_TOKENS = 1024
_MIN_GRAPH_TREES = 8
_MAX_GRAPH_REQS = 512
# A padded request costs a whole tree, so small batches get finer steps than vLLM's.
_REQUEST_SIZES = (
    1,
    2,
    3,
    4,
    5,
    6,
    8,
    10,
    12,
    16,
    20,
    24,
    *range(32, 128, 16),
    *range(128, 513, 32),
)


def widen_capture_sizes(config: "VllmConfig") -> None:
    """Raise vLLM's default ceiling for decode graphs, unless the user set any size."""
    from vllm.platforms import current_platform

    compilation = config.compilation_config
    typed = (
        compilation.cudagraph_capture_sizes,
        compilation.max_cudagraph_capture_size,
        compilation.decode_cudagraph_capture_request_sizes,
        compilation.max_decode_cudagraph_capture_requests,
    )
    if config.model_config.enforce_eager or any(size is not None for size in typed):
        return
    most = min(config.scheduler_config.max_num_seqs, _MAX_GRAPH_REQS)
    sizes = [size for size in _REQUEST_SIZES if size < most]
    compilation.decode_cudagraph_capture_request_sizes = [*sizes, most]
    if compilation.max_decode_cudagraph_capture_tokens is None:
        compilation.max_decode_cudagraph_capture_tokens = max(
            _MIN_GRAPH_TOKENS,
            _MIN_GRAPH_TREES * (config.num_speculative_tokens + 1),
            current_platform.get_cudagraph_capture_defaults(config).max_decode_tokens or 0,
        )


def max_step_tokens(config: "VllmConfig") -> int:
    """The most rows that a step of trees can have and keep its graph, if there are graphs."""
    from vllm.config.compilation import decode_cudagraph_capture_max_tokens

    scheduler = config.scheduler_config
    most = scheduler.max_num_scheduled_tokens or scheduler.max_num_batched_tokens
    return min(most, decode_cudagraph_capture_max_tokens(config.compilation_config) or most)
