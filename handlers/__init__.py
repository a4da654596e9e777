"""TorchServe handlers: the only code that imports `ts`. Installed as `tsllm.handlers`."""

from tsllm.handlers.classifier import ClassifierHandler
from tsllm.handlers.text import TextHandler

__all__ = ["ClassifierHandler", "TextHandler"]
