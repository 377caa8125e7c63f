"""Formats that keep a weight as a small unsigned code, and multiply it by an 8-bit activation."""
