"""Networks that the engine can run."""
