"""Add, abort and step, and the thread that owns them."""
