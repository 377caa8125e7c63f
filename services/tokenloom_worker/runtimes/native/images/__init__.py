"""Encodes the images that the engine asks for, beside its steps."""
