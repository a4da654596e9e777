"""The HTTP APIs: parses request bodies into generations, and encodes the engine's output as replies."""
