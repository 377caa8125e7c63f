"""Turns the command lines of TGI and FastChat into our own. Nothing else knows of their flags."""
