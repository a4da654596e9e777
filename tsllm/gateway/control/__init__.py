"""The registry of models, and the workers that serve them."""
