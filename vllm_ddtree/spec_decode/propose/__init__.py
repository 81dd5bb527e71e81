"""Drafting: one mixin that grows the trees, and an adapter for each family of drafters."""
