"""Parses a model's output into thinking, text and tool calls."""
