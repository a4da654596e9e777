"""A model's files: its configuration and its weights, plain or quantized."""
