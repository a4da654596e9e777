"""TorchServe handlers: the only code that imports `ts`. Installed as `tsllm.handlers`."""
