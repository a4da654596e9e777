"""Runs a model description on a CUDA or ROCm GPU, with torch and Triton."""
