"""What cannot be packed: each request in turn, on the model's own cache."""
