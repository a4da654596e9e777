"""TorchServe handlers and model archives for large language models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tsllm.api.llm import LLM
    from tsllm.engine.outputs import Output
    from tsllm.sampling.params import SamplingParams

__version__ = "0.3.0"
__all__ = ["LLM", "Output", "SamplingParams", "__version__"]

# Imported on first use, so that the command line starts at once.
_HOMES = {"LLM": "tsllm.api.llm", "Output": "tsllm.engine.outputs", "SamplingParams": "tsllm.sampling.params"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tsllm' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
