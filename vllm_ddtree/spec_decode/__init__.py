"""The `ddtree` speculative method inside vLLM."""
