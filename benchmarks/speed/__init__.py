"""How fast, and how accurately, the engine runs a model."""
