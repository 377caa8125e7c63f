"""Runs the models of `serve`: starts them, replaces them, and stops those that are unused."""
