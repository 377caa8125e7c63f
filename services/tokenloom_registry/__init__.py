"""The registry: leases and watches. Not a public API."""
