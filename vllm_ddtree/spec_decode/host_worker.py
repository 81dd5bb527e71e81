"""The worker for the host platform."""

# isort: off
# The host's worker must load first: it readies torch for vLLM's GPU code.
from vllm_ddtree.host.worker import HostWorker
from vllm_ddtree.spec_decode.worker import TreeWorker

# isort: on


class HostTreeWorker(TreeWorker, HostWorker):
    pass
