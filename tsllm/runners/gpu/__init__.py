"""Runs a model description on a CUDA or ROCm card, with torch and Triton."""
