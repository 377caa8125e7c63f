"""What the mesh around the engine costs: its services, and its other callers."""
