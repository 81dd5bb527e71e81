"""Build K2.6 as one rank would, with no engine. This changes global state, so use a child."""

import tempfile

from vllm import EngineArgs
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import (
    get_pp_group,
    get_tp_group,
    init_distributed_environment,
    initialize_model_parallel,
)


def configure(kimi, method="ddtree", **arguments):
    if method is not None:
        spec = {"method": method, "model": str(kimi.drafter), "num_speculative_tokens": 7}
        arguments["speculative_config"] = spec
    return EngineArgs(str(kimi.target), **arguments).create_engine_config()


def start_rank():
    import vllm_ddtree.host.moe  # noqa: F401

    with set_current_vllm_config(VllmConfig()), tempfile.TemporaryDirectory() as folder:
        init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
        initialize_model_parallel()


def pose_as(config, tp_rank=0, pp_rank=0):
    """Building and loading only ask a group for its size and our place in it."""
    parallel = config.parallel_config
    for group, rank, size in (
        (get_tp_group(), tp_rank, parallel.tensor_parallel_size),
        (get_pp_group(), pp_rank, parallel.pipeline_parallel_size),
    ):
        group.rank = group.rank_in_group = rank
        group.ranks, group.world_size = list(range(size)), size
