"""The Mistral families."""
