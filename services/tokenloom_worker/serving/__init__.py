"""Generations on the event loop: validation, admission, events and hand-over."""
