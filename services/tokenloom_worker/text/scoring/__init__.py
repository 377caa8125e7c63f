"""Turns a query and a document, or one text, into the tokens that a scoring model reads."""
