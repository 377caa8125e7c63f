"""Finds and renders chat templates."""
