"""A one-node Ray cluster that talks to nothing but the loopback interface."""

import multiprocessing.connection
import os
import tempfile
from contextlib import contextmanager
from pathlib import Path

ENVIRONMENT = {
    # Otherwise Ray swaps 127.0.0.1 for the address that routes to a public DNS server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "PYTHONPATH": str(Path(__file__).parents[2]),  # workers import the tests' probe
}


def _host(pipe, num_ranks, folder):
    import ray
    from ray._private.node import Node

    # The dashboard's process queries cloud metadata addresses, even when it is switched off.
    Node.start_api_server = Node.start_monitor = lambda *args, **kwargs: None
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)  # or Ray refuses the logical GPUs
    os.environ.pop("VLLM_DDTREE_PLATFORM", None)  # as on a cluster that someone else started
    ray.init(
        address="local",
        num_cpus=0,
        num_gpus=num_ranks,
        resources={"TPU": 0},  # a TPU that Ray found would be looked up in the cloud
        include_dashboard=False,
        object_store_memory=80 * 2**20,
        _node_ip_address="127.0.0.1",
        _temp_dir=folder,
    )
    try:
        pipe.send(ray.get_runtime_context().gcs_address)
        multiprocessing.connection.wait([pipe, multiprocessing.parent_process().sentinel])
    finally:
        ray.shutdown()


@contextmanager
def ray_cluster(num_ranks):
    """Start Ray, for engines that this process starts. It changes the environment for good."""
    from ray._private import ray_constants

    os.environ.update(ENVIRONMENT)
    ray_constants.ENABLE_RAY_CLUSTER = False  # Ray has read its variable already
    ours, theirs = multiprocessing.Pipe()
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp") as folder:  # socket paths are short
        # An engine forked from a process that is connected to Ray hangs, so another one hosts it.
        context = multiprocessing.get_context("fork")
        host = context.Process(target=_host, args=(theirs, num_ranks, folder))
        host.start()
        theirs.close()
        try:
            os.environ["RAY_ADDRESS"] = ours.recv()
            yield
        finally:
            if host.is_alive():
                ours.send("stop")
            host.join(60)
