"""A one-node Ray cluster that talks to nothing but the loopback interface."""

import os
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

ENVIRONMENT = {
    # Otherwise Ray swaps 127.0.0.1 for the address that routes to a public DNS server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "PYTHONPATH": str(Path(__file__).parents[2]),  # workers import the tests' probe
}


@contextmanager
def ray_cluster(num_ranks):
    """Start Ray and connect this process."""
    os.environ.update(ENVIRONMENT)
    import ray
    from ray._private import node, ray_constants

    with (
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),  # read at import
        tempfile.TemporaryDirectory(prefix="ray", dir="/tmp") as folder,  # socket paths are short
        # The dashboard's process queries cloud metadata addresses, even when it is switched off.
        mock.patch.object(node.Node, "start_api_server"),
        mock.patch.object(node.Node, "start_monitor"),
    ):
        with mock.patch.dict(os.environ):
            os.environ.pop("CUDA_VISIBLE_DEVICES", None)  # or Ray refuses the logical GPUs
            os.environ.pop("VLLM_DDTREE_PLATFORM", None)  # as on a cluster that others started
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
            # The engine core is another process, which must join this cluster and start none.
            os.environ["RAY_ADDRESS"] = ray.get_runtime_context().gcs_address
            yield
        finally:
            ray.shutdown()
