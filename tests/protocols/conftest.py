import json

import pytest

from support.dialects import XML_TEMPLATE, save_with_template
from support.models import save_tiny
from support.replies import answer, events, named_events, script
from tsllm import LLM
from tsllm.protocols.hooks import Hooks
from tsllm.protocols.http.body import Call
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
        if not body.get("stream"):
            return json.loads(data)
        return named_events(data) if route in ("v1/responses", "v1/messages") else events(data)

    def prompt_of(self, route, **body):
        """The text that a request gives the model."""
        (generation,) = self.service.open(Call({"body": body}, route, "application/json")).generations
        return self.service.served.tokenizer.decode(generation.tokens)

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
def byte_weights(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bytes")
    save_tiny(folder, vocab_size=512, max_position_embeddings=8192, num_hidden_layers=1)
    return folder


@pytest.fixture
def model_with(byte_weights, tmp_path_factory):
    """Makes an Api on random weights, from a template and a sample of what its model writes."""

    def make(template, written="", settings=None, **config):
        folder = save_with_template(tmp_path_factory.mktemp("model"), byte_weights, template, written, **config)
        return Api(LLM(folder, max_num_seqs=16, **(settings or {})))

    return make


@pytest.fixture
def xml(model_with):
    return model_with(XML_TEMPLATE)


@pytest.fixture
def say(monkeypatch):
    """Makes an Api's model write this text."""
    return lambda api, text: script(monkeypatch, api.llm, api.llm.model.input_processor.encode(text))


@pytest.fixture(scope="session")
def make_api():
    return Api
