"""Measures any OpenAI-style server."""
