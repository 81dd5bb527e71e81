"""`vllm-ddtree bench`."""
