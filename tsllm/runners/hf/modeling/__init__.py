"""Any decoder that transformers defines, with weights that we load, quantize and shard."""
