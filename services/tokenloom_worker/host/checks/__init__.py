"""What every runtime checks in a request before it runs."""
