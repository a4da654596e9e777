"""Formats and tool calls, on random weights: only the grammar can make them right."""

import json
import re

import jsonschema
import pytest

from support.replies import script
from tsllm import LLM
from tsllm.errors import RequestError

SCHEMA = {
    "type": "object",
    "properties": {"unit": {"$ref": "#/$defs/unit"}, "days": {"type": "integer", "minimum": 1, "maximum": 9}},
    "required": ["unit", "days"],
    "additionalProperties": False,
    "$defs": {"unit": {"enum": ["°C", "°F"]}},
}
TOOLS = [
    {"type": "function", "function": {"name": "forecast", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "now"}},
]


def contents(reply):
    assert {choice["finish_reason"] for choice in reply["choices"]} == {"stop"}
    return [choice["message"]["content"] for choice in reply["choices"]]


def test_json(tiny_api, api):
    form = {"type": "json_schema", "json_schema": {"name": "f", "strict": True, "schema": SCHEMA}}
    for text in contents(tiny_api.chat(response_format=form, n=6, seed=0)):
        jsonschema.validate(json.loads(text), SCHEMA)
    reply = api.chat(
        "Give Bob's age, 30, as JSON.", response_format={"type": "json_object"}, temperature=0, max_tokens=80
    )
    assert isinstance(json.loads(contents(reply)[0]), dict)


def test_regex_and_choice(tiny_api):
    pattern, choices = r"[0-9]{3}/(é|ü)", ["yes", 'say "no"', "a|b\n"]
    assert all(re.fullmatch(pattern, text) for text in contents(tiny_api.chat(guided_regex=pattern, n=5, seed=0)))
    assert set(contents(tiny_api.chat(structured_outputs={"choice": choices}, n=40, seed=0))) == set(choices)


@pytest.mark.parametrize(
    ("options", "names", "several"),
    [
        ({"tool_choice": "required"}, {"forecast", "now"}, True),
        ({"tool_choice": "required", "parallel_tool_calls": False}, {"forecast", "now"}, False),
        ({"tool_choice": {"type": "function", "function": {"name": "forecast"}}}, {"forecast"}, False),
        (
            {"tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[1:]}}},
            {"now"},
            True,
        ),
    ],
)
def test_a_required_call_is_made_by_any_model(make_api, tiny_text, options, names, several):
    api = make_api(LLM(tiny_text))
    fond_of_lists = {str(api.llm.model.input_processor.encode(text)[0]): 8 for text in "[},"}
    reply = api.chat(tools=TOOLS, n=16, seed=0, logit_bias=fond_of_lists, **options)
    assert {(choice["finish_reason"], choice["message"]["content"]) for choice in reply["choices"]} == {
        ("tool_calls", None)
    }
    turns = [choice["message"]["tool_calls"] for choice in reply["choices"]]
    assert (max(map(len, turns)) > 1) == several
    calls = [call["function"] for turn in turns for call in turn]
    assert {call["name"] for call in calls} == names
    for call in calls:
        jsonschema.validate(json.loads(call["arguments"]), SCHEMA if call["name"] == "forecast" else {"const": {}})


def test_calls_stream_as_they_are_joined_and_come_back_as_history(tiny_api, monkeypatch):
    text = '<think>Why not</think>Sure.\n<tool_call>{"name": "now", "arguments": {}}</tool_call>'
    script(monkeypatch, tiny_api.llm, tiny_api.llm.model.input_processor.encode(text))
    message = tiny_api.chat(tools=TOOLS)["choices"][0]["message"]
    deltas = [chunk["choices"][0]["delta"] for chunk in tiny_api.chat(tools=TOOLS, stream=True)]
    for key, expected in (("reasoning_content", "Why not"), ("content", "Sure.")):
        assert "".join(delta.get(key, "") for delta in deltas) == message[key] == expected
    assert (
        deltas[-1]["tool_calls"][0]["function"]
        == message["tool_calls"][0]["function"]
        == {"name": "now", "arguments": "{}"}
    )
    assert "<tool_call>" in tiny_api.chat(tools=TOOLS, tool_choice="none")["choices"][0]["message"]["content"]

    result = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "noon"}
    ids = tiny_api.post("v1/tokenize", messages=[message | {"content": None}, result], tools=TOOLS)["tokens"]
    prompt = tiny_api.post("v1/detokenize", tokens=ids)["prompt"]
    assert all(part in prompt for part in ("forecast", '{"name": "now", "arguments": {}}', "<tool_response>\nnoon"))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"guided_regex": "("}, "guided_regex cannot be enforced"),
        ({"guided_json": {"type": "sandwich"}}, "sandwich"),
        ({"guided_json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"guided_json": {"description": "x" * 100_001}}, "limit is 100000"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "one output format"),
        ({"response_format": {"type": "json_schema"}}, "json_schema is required"),
        ({"tool_choice": "required"}, "no tools"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "other"}}}, "'other'"),
    ],
)
def test_refusals(tiny_api, body, message):
    with pytest.raises(RequestError, match=message):
        tiny_api.chat(**body)
