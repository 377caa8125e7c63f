"""Batch-invariant CPU kernels, compiled by Numba."""
