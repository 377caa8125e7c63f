"""Finds, loads and checks a checkpoint."""
