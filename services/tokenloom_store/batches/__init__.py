"""Batches: validating an input, having gateways answer its lines, and writing the results."""
