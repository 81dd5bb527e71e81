"""Whether the host platform has its C++ kernels."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache

from vllm.logger import init_logger

from vllm_ddtree.ops import native
from vllm_ddtree.ops.backend import Backend
from vllm_ddtree.ops.loader import BuildError

logger = init_logger(f"vllm.{__name__}")

LIBRARIES = ("layers", "attention", "sampling", "processors", "step", "drafting")


@cache
def host_backend() -> Backend:
    """`cpp` if the kernels build, or else `torch`, with one notice."""
    try:
        with ThreadPoolExecutor(len(LIBRARIES)) as pool:
            list(pool.map(native.load, LIBRARIES))
    except BuildError as error:
        logger.warning(
            "The host platform runs on torch and Triton's interpreter, many times slower: %s", error
        )
        return "torch"
    return "cpp"
