"""A disk cache of what a start computes from a checkpoint: digests and packed weights."""
