"""Encoders and encoder-decoders that run in transformers."""
