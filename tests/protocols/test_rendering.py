"""A render route gives exactly the tokens that its request would give the model."""

import json

import pytest

from tsllm.errors import RequestError
from tsllm.protocols.http.body import Call

MESSAGES = [{"role": "user", "content": "What is the weather?"}]
FUNCTION = {"name": "weather", "parameters": {"type": "object"}}


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("v1/chat/completions", {"messages": MESSAGES, "tools": [{"type": "function", "function": FUNCTION}]}),
        ("v1/chat/completions", {"messages": MESSAGES, "truncate_prompt_tokens": 9, "stream": True}),
        ("v1/responses", {"input": "Hi", "instructions": "Be brief.", "tools": [{"type": "function", **FUNCTION}]}),
        ("v1/messages", {"messages": MESSAGES, "system": "Be brief.", "max_tokens": 5}),
        ("v1/completions", {"prompt": ["One", "and two more", [5, 6]], "truncate_prompt_tokens": 4}),
    ],
)
def test_the_ids_are_the_prompts(xml, route, body):
    generations = xml.service.open(Call({"body": body}, route, "application/json")).generations
    reply = xml.service.open(Call({"body": body}, f"{route}/render", "application/json"))
    assert not reply.generations and not reply.streams
    rendered = json.loads(reply.drain())
    rendered = rendered if route == "v1/completions" else [rendered]
    assert [each["token_ids"] for each in rendered] == [list(each.tokens) for each in generations]


def test_a_bad_request_names_its_field(xml):
    with pytest.raises(RequestError, match=r"prompt\[1\]: .*token ids are 0 to"):
        xml.post("v1/completions/render", prompt=[[5], [10**9]])
    with pytest.raises(RequestError, match="no_stop_trim"):
        xml.post("v1/chat/completions/render", messages=MESSAGES, no_stop_trim=True)
