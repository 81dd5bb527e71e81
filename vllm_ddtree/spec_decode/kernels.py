"""The back end of the tree ops and of compaction. Attention picks its own, by shape."""

import torch

from vllm_ddtree.ops import native
from vllm_ddtree.ops.backend import Backend
from vllm_ddtree.ops.loader import BuildError


def tree_backend(requested: Backend | str, device: torch.device) -> Backend:
    if device.type != "cpu" or requested == "triton":
        return "triton"
    if requested == "torch":
        return "torch"
    try:
        native.load("compaction")
    except BuildError:
        if requested == "cpp":
            raise
        return "torch"
    return "cpp"
