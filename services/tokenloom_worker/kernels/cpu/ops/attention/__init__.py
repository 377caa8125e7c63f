"""Attention: the cache write, the products over cached blocks, and the softmax between them."""
