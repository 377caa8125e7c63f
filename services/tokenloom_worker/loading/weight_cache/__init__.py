"""Keeps on disk what a start works out from a checkpoint: its digests, and its packed weights."""
