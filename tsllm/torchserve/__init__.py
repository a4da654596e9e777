"""Running TorchServe, for `tsllm serve`."""
