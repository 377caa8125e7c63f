"""Tiny checkpoints, adapters and tokenizers, and a hub that serves them."""
