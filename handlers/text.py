"""The default handler: text generation."""

from tsllm.handlers.base import LLMHandler
from tsllm.protocols.predict.pooling import service_for
from tsllm.protocols.served import Served
from tsllm.protocols.service import Service


class TextHandler(LLMHandler):
    """Answers plain text with its continuation, and speaks OpenAI and KServe."""

    def make_service(self, served: Served) -> Service:
        return service_for(served)
