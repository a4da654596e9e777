"""Llama-shaped models on a CPU: the whole step is one call into C++."""
