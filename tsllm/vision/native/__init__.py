"""Described vision towers on the C++ core. Nothing here imports torch or transformers."""
