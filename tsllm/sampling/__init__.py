"""Sampling: its parameters, biases and bans, the samplers, and log-probabilities."""
