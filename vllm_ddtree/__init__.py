"""Exact tree speculative decoding for stock vLLM."""
