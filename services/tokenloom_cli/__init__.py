"""The `tokenloom` command. Not a public API."""
