"""TorchServe handlers: the only code that imports `ts`. Installed as `tsllm.handlers`."""

from tsllm.handlers.classifier import ClassifierHandler
from tsllm.handlers.embedding import EmbeddingHandler
from tsllm.handlers.generation import GenerationHandler
from tsllm.handlers.text import TextHandler
from tsllm.work.cancellation import RequestCancelled

__all__ = ["ClassifierHandler", "EmbeddingHandler", "GenerationHandler", "RequestCancelled", "TextHandler"]
