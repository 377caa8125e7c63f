"""Continuous batching over a paged cache. It knows tokens, not text."""
