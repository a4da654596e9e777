"""For each runner, how to size and load a model."""
