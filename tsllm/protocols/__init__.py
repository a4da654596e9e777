"""Bytes to requests, and outputs to bytes."""
