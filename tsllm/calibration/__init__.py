"""Calibrated int4: at build, rounds the weights so that the model's activations on a sample text change least."""
