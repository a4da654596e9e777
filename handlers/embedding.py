"""The handler of embedders, rerankers and classification models."""

from tsllm.handlers.base import LLMHandler
from tsllm.protocols.predict.pooling import service_for
from tsllm.protocols.served import Served
from tsllm.protocols.service import Service


class EmbeddingHandler(LLMHandler):
    """Gives texts vectors or labels, or documents an order. `edit_prompt` sees each text, or the query."""

    def make_service(self, served: Served) -> Service:
        return service_for(served)
