"""Text to tokens and back: chat templates, detokenizing and stop strings."""
