"""Speculative decoding: draft tokens from n-grams or from a draft model."""
