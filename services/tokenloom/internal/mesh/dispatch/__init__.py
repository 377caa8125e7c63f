"""Keeps each generation on a worker: the calls, the links that carry them, and their placing."""
