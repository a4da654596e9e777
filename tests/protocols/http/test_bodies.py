"""Bodies as people send them, and as nobody should."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tsllm.errors import RequestError
from tsllm.protocols.http.body import Call, read_body
from tsllm.protocols.openai.schemas import ChatRequest, CompletionRequest
from tsllm.protocols.predict.classifier import ClassifierService
from tsllm.settings import Settings

TEXT = '{\r\n "prompt": "café"\r\n}\r\n'


def read(data, content_type=""):
    return read_body(Call({"body": data}, "", content_type))


@pytest.mark.parametrize(
    ("data", "content_type"),
    [
        (TEXT.encode(), ""),
        (TEXT.encode("utf-8-sig"), "application/json"),
        (TEXT.encode("utf-16"), "application/json"),
        (TEXT.encode("utf-16-le"), "Application/JSON; charset=UTF-16LE"),
        (TEXT.encode("latin-1"), 'application/json; charset="ISO-8859-1"'),
    ],
)
def test_json(data, content_type):
    assert read(data, content_type) == {"prompt": "café"}


def test_text_stays_text():
    assert read("\ufeffcafé", "text/plain") == read("café".encode("utf-16")) == "café"
    assert read(TEXT, "text/plain") == TEXT
    assert read(b'{"name": "a prompt that starts some JSON",') == '{"name": "a prompt that starts some JSON",'


@pytest.mark.parametrize(
    ("data", "content_type", "message"),
    [
        (b"", "", "empty"),
        (b"caf\xe9", "text/plain", "not valid UTF-8 at byte 3"),
        ("hi".encode("utf-16-le"), "", "byte-order mark"),
        (b"hi", "text/plain; charset=rot13", "charset"),
        (b'{"prompt": "a",}', "", "not valid JSON"),
        (b"[1]", "application/json", "must be an object"),
        (b'{"top_p": NaN}', "application/json", "nan"),
        (b'{"prompt": "\\ud800"}', "application/json", "surrogate"),
        (b'{"a":' * 65 + b"1" + b"}" * 65, "application/json", "64 levels"),
        (b"[" * 50_000, "application/json", "64 levels"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_refusals(data, content_type, message):
    with pytest.raises(RequestError, match=message):
        read(data, content_type)


words = st.sampled_from(
    [
        *("role", "user", "assistant", "tool", "content", "type", "text", "function", "name", "arguments", "f", "data"),
        *(
            "tool_calls",
            "json_schema",
            "schema",
            "json",
            "regex",
            "choice",
            "required",
            "$ref",
            "#",
            "BYTES",
            "prompt",
            "5",
        ),
    ]
)
numbers = st.integers(-2, 5) | st.sampled_from([2**31, 2**64, -(2**63), 10**400]) | st.floats() | st.floats(0, 1)
leaves = st.none() | st.booleans() | numbers | words | st.text(max_size=4)
values = st.recursive(leaves, lambda v: st.lists(v, max_size=3) | st.dictionaries(words, v, max_size=3), max_leaves=8)
keys = sorted({*ChatRequest.model_fields, *CompletionRequest.model_fields, "parameters", "inputs", "tokens", "policy"})
CHAT = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 2}
FUNCTION = {"name": "f", "strict": True}
PARAMETERS = {"properties": {"data": {"type": "string"}}}
RESPONSE = {
    "input": [{"type": "function_call", "name": "f", "arguments": "{}"}, {"role": "user", "content": "a"}],
    "tools": [{"type": "function", "parameters": PARAMETERS, **FUNCTION}],
    "text": {"format": {"type": "json_object"}},
    "max_output_tokens": 2,
}
MESSAGE = {
    "messages": [{"role": "user", "content": [{"type": "tool_result", "content": "a"}]}],
    "tools": [{"input_schema": PARAMETERS, **FUNCTION}],
    "thinking": {"type": "enabled"},
    "max_tokens": 2,
}
starts = st.sampled_from(
    [
        ("v1/completions", {"prompt": "a", "max_tokens": 2}),
        ("v1/chat/completions", CHAT),
        (
            "v1/chat/completions",
            CHAT | {"tools": [{"type": "function", "function": {"name": "f"}}], "tool_choice": "required"},
        ),
        ("", {"prompt": "a", "max_tokens": 2}),
        ("", {"instances": ["a", CHAT], "parameters": {"max_tokens": 2}}),
        ("", {"inputs": [{"name": "a", "data": ["a"]}], "parameters": {"max_tokens": 2}}),
        ("", {"content": ["a"]}),
        ("v1/responses", RESPONSE),
        ("v1/messages", MESSAGE),
        ("v1/tokenize", {"prompt": "a"}),
        ("v1/detokenize", {"tokens": [1]}),
    ]
)


def mutate(value, data, top=True):
    """Replaces or adds one value, at any depth."""
    if isinstance(value, dict) and (top or data.draw(st.booleans())):
        key = data.draw(
            st.sampled_from(list(value) or ["a"]) | (st.sampled_from(keys) if top else words | st.sampled_from(keys))
        )
        return value | {key: mutate(value.get(key), data, top=False)}
    if isinstance(value, list) and value and data.draw(st.booleans()):
        return [mutate(value[0], data, top=False), *value[1:]]
    return data.draw(leaves | values)


def assert_answered_or_refused(api, body, route, content_type):
    try:
        assert isinstance(api.raw(body, route, content_type), bytes)
    except RequestError as error:
        assert 400 <= error.status < 500, error
    assert not api.llm.model.engine.busy


@pytest.fixture(scope="module")
def judge(tiny_api, make_api):
    return make_api(tiny_api.llm, ClassifierService, Settings(labels=["a", "b c"]))


@settings(max_examples=800)
@given(starts, st.data())
def test_no_json_is_a_server_error(tiny_api, judge, start, data):
    route, body = start
    api = judge if "content" in body else tiny_api
    for _ in range(data.draw(st.integers(1, 2))):
        body = mutate(body, data)
    assert_answered_or_refused(api, json.dumps(body).encode(), route, "application/json")


@settings(max_examples=100)
@given(
    st.binary(max_size=12),
    st.sampled_from(["", "v1/completions"]),
    st.sampled_from(["", "text/x; charset=utf-16", "a/json"]),
)
def test_no_bytes_are_a_server_error(tiny_api, body, route, content_type):
    assert_answered_or_refused(tiny_api, body, route, content_type)
