"""`tokenloom batch`."""
