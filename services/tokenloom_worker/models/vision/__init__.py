"""The half of a vision-language model that turns pixels into features. It runs in transformers."""
