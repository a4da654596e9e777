"""The gateway of `tsllm serve`: what TorchServe lacks in production, in front of it."""
