"""Callers: polite, hostile, and with poor connections."""
