"""The operations that the tuned decoder is written in."""
