"""Writing and reading model archives."""
