import json

import pytest

from support.replies import answer, events
from tsllm import LLM
from tsllm.protocols.hooks import Hooks
from tsllm.protocols.served import Served
from tsllm.protocols.service import TextService


class Api:
    def __init__(self, llm, service_type=TextService, settings=None):
        self.llm = llm
        self.service = service_type(Served(llm.model, settings or llm.settings, "llm", "1.0", Hooks()))

    def raw(self, body, route="", content_type="application/json"):
        return answer(self.llm, self.service, body, route, content_type)

    def post(self, route="", **body):
        data = self.raw(body, route)
        return events(data) if body.get("stream") else json.loads(data)

    def complete(self, **body):
        return self.post("v1/completions", **body)

    def chat(self, content="Hello", **body):
        return self.post("v1/chat/completions", **{"messages": [{"role": "user", "content": content}]} | body)


@pytest.fixture(scope="session")
def api(smol):
    return Api(smol)


@pytest.fixture(scope="session")
def tiny_api(tiny_text):
    """Random weights: fast, and fond of odd tokens."""
    return Api(LLM(tiny_text, max_model_len=400))


@pytest.fixture(scope="session")
def make_api():
    return Api
