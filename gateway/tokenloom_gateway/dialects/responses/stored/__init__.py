"""Responses that the store keeps, or runs in the background."""
