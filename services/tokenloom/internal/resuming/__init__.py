"""Lets a reader that has kept only an id go on with an answer, through any gateway or client."""
