"""The engine that runs requests step by step, and the thread that owns it."""
