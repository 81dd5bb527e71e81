"""`vllm-ddtree check`."""
