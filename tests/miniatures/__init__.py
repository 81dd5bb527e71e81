"""The package's miniatures, under the name that scripts outside this repository import."""

from vllm_ddtree._harness.miniatures import kimi, qwen

__all__ = ["kimi", "qwen"]
