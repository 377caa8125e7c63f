"""Turns command lines of TGI, vLLM and FastChat into our own. Nothing else knows their flags."""
