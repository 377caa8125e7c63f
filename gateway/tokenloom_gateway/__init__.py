"""The gateway: HTTP dialects and the gRPC front door. Not a public API."""
