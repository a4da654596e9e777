"""The Python API: the engine without a server."""
