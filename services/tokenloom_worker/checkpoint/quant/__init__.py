"""Quantised checkpoints: their methods, and how each stores its matrices."""
