"""Runs a model description in the C++ core: one call for each step."""
