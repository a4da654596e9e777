"""The front door of `tsllm serve`: what TorchServe lacks in production, in front of it."""
