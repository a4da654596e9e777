"""Requests go in, tokens and text come out."""
