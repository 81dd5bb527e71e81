"""Kernels over the paged KV cache. Needs torch and Triton, never vLLM."""
