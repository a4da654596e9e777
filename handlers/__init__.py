"""TorchServe handlers: the only code that imports `ts`. Installed as `tsllm.handlers`."""

from tsllm.handlers.classifier import ClassifierHandler
from tsllm.handlers.embedding import EmbeddingHandler
from tsllm.handlers.engine_client import RequestCancelled
from tsllm.handlers.generation import GenerationHandler
from tsllm.handlers.text import TextHandler

__all__ = ["ClassifierHandler", "EmbeddingHandler", "GenerationHandler", "RequestCancelled", "TextHandler"]
