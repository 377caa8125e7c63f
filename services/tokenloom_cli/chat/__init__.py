"""`tokenloom chat`."""
