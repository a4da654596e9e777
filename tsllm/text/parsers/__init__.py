"""A model's output to thinking, text and tool calls."""
