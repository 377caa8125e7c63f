"""The store: responses, files and batches, in SQLite or PostgreSQL."""
