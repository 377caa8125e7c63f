"""The adapters of `--adapters`: which can be batched, and how a worker takes them in."""
