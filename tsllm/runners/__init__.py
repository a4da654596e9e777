"""A step's plan goes in, logits come out."""
