"""Finds a model on disk, or downloads it from the Hugging Face hub."""
