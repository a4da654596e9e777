"""Checkpoints that other programs have quantized."""
