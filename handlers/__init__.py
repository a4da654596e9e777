"""TorchServe handlers: the only code that imports `ts`. Installed as `tsllm.handlers`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tsllm.handlers.classifier import ClassifierHandler
    from tsllm.handlers.embedding import EmbeddingHandler
    from tsllm.handlers.generation import GenerationHandler
    from tsllm.handlers.text import TextHandler
    from tsllm.work.cancellation import RequestCancelled

__all__ = ["ClassifierHandler", "EmbeddingHandler", "GenerationHandler", "RequestCancelled", "TextHandler"]

# Imported on first use, so that the worker of an ordinary archive loads neither the engine nor its packages.
_HOMES = {
    "ClassifierHandler": "tsllm.handlers.classifier",
    "EmbeddingHandler": "tsllm.handlers.embedding",
    "GenerationHandler": "tsllm.handlers.generation",
    "RequestCancelled": "tsllm.work.cancellation",
    "TextHandler": "tsllm.handlers.text",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tsllm.handlers' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
