"""Files, kept in chunks."""
