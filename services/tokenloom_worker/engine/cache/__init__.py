"""Which parts of the cache each sequence holds, and what can be reused. Touches no tensors."""
