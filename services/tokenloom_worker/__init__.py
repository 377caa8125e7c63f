"""The worker: it serves one model. Not a public API."""
