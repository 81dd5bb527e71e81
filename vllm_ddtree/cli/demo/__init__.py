"""`vllm-ddtree demo`."""
