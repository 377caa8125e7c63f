"""The pictures in a chat."""
