"""Any transformers decoder on one unpadded row, with our paged attention."""
