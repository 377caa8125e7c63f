"""gRPC plumbing that the client, registry, worker and gateway share."""
