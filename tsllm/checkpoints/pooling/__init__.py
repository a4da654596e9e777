"""The pooling config of an embedder, from sentence-transformers' files."""
