"""The `vllm-ddtree` command."""
