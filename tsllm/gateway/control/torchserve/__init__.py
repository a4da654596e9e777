"""The WorkerBackend and its Workers, on one TorchServe. None of TorchServe's quirks gets past this package."""
