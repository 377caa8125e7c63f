"""Stubs generated from protos/tokenloom/v1 by `make stubs`."""
