"""A conversation to a prompt, by the model's chat template."""
