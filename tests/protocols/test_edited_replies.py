"""What `edit_reply` takes out of a reply does not reach the client in another form."""

import json
from types import SimpleNamespace

import pytest

from support.replies import answer, events, script
from tsllm import LLM
from tsllm.protocols.hooks import Hooks
from tsllm.protocols.served import Served
from tsllm.protocols.service import TextService

SCORED = [
    ("v1/completions", {"prompt": "Hi", "logprobs": 1}),
    ("v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}], "logprobs": True}),
    ("", {"inputs": "Hi", "parameters": {"details": True}}),
]


@pytest.fixture(scope="module")
def llm(tiny_text):
    return LLM(tiny_text)


def edited(llm, edit, body, route):
    served = Served(llm.model, llm.settings, "llm", "1.0", Hooks(SimpleNamespace(edit_reply=edit)))
    return answer(llm, TextService(served), body, route).decode()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("route", "body"), SCORED)
def test_the_tokens_of_a_changed_reply_are_left_out(llm, route, body, stream, monkeypatch):
    script(monkeypatch, llm, ids := llm.encode(" the secret"))
    spelling = "secret" if route else f'"id":{ids[-1]},'
    reply = edited(llm, lambda text: "Withheld.", body | {"stream": stream}, route)
    assert "Withheld." in reply and spelling not in reply
    assert (spelling if not route else '" secret"') in edited(llm, str.strip, body | {"stream": stream}, route)


def test_usage_still_counts_them(llm, monkeypatch):
    script(monkeypatch, llm, ids := llm.encode(" the secret"))
    body = {"prompt": "Hi", "stream": True, "stream_options": {"include_usage": True}}
    whole = json.loads(edited(llm, lambda text: "Withheld.", {"prompt": "Hi"}, "v1/completions"))
    streamed = events(edited(llm, lambda text: "Withheld.", body, "v1/completions").encode())[-1]
    assert whole["usage"]["completion_tokens"] == streamed["usage"]["completion_tokens"] == len(ids) + 1
