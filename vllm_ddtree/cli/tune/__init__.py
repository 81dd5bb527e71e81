"""`vllm-ddtree tune`."""
