"""Model definitions that vLLM loads through its registry."""
