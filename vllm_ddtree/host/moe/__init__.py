"""Mixtures of experts on the host platform.

Importing this package puts our routers and experts under vLLM's MoE layer, which still does the
shared expert, the loading and the communication.
"""

from vllm_ddtree.host.moe import config, methods, mxfp4, routing  # noqa: F401

config.register()
routing.register()
