"""int4 weights that are fitted, at build, to what the model computes on a text."""
