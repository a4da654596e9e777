"""Speculative decoding: draft tokens from n-grams, from a prediction head or from a draft model."""
