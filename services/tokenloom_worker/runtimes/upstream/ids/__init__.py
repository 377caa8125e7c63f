"""Exchanges token ids with an outside engine, while the worker does all the text handling."""
