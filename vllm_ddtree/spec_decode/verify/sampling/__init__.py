"""Sampling at the nodes of a tree, with vLLM's own sampler and noise."""
