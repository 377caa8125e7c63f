"""The embeddings route's request and reply."""
