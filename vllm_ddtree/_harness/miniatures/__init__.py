"""Tiny targets and drafters with random weights, in the published formats."""
