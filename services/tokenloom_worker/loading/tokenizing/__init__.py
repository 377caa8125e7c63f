"""Loads a checkpoint's tokenizer and chat template, with or without its weights."""
