"""GGUF files as checkpoints. Only a build reads them, so an archive's host needs no gguf package."""
