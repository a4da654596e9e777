"""File formats that hold tensors: safetensors, GGUF, llama2.c and pickles."""
