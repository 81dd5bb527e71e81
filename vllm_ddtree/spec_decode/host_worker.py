"""Users' workers for the host platform may extend this name. There `TreeWorker` is the same."""

from vllm_ddtree.spec_decode.worker import TreeWorker


class HostTreeWorker(TreeWorker):
    pass
