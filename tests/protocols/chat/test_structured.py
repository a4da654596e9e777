"""Formats, on random weights: only the grammar can make them right."""

import json
import re

import jsonschema
import pytest

from tsllm.errors import RequestError

SCHEMA = {
    "type": "object",
    "properties": {"unit": {"$ref": "#/$defs/unit"}, "days": {"type": "integer", "minimum": 1, "maximum": 9}},
    "required": ["unit", "days"],
    "additionalProperties": False,
    "$defs": {"unit": {"enum": ["°C", "°F"]}},
}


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


@pytest.mark.parametrize("grammar", ['root ::= "a" [0-9] "!"', 'start: "a" /[0-9]/ "!"'])
def test_a_grammar_in_gbnf_or_lark(tiny_api, grammar):
    for body in ({"guided_grammar": grammar}, {"structured_outputs": {"grammar": grammar}}):
        assert all(re.fullmatch("a[0-9]!", text) for text in contents(tiny_api.chat(**body, n=3, seed=0)))


def test_a_keyword_that_cannot_be_enforced_is_refused_where_the_whole_schema_is_promised(tiny_api):
    schema = {"type": "array", "items": {"enum": [1, 2]}, "maxItems": 2, "uniqueItems": True}
    form = {"type": "json_schema", "json_schema": {"name": "f", "schema": schema}}
    assert set(json.loads(contents(tiny_api.chat(response_format=form, seed=0))[0])) <= {1, 2}
    for promised in ({"guided_json": schema}, {"structured_outputs": {"json": schema}}):
        with pytest.raises(RequestError, match=r"uniqueItems.*response_format without strict"):
            tiny_api.chat(**promised)
    with pytest.raises(RequestError, match=r"'response_format\.json_schema\.items' is not supported"):
        tiny_api.chat(response_format={"type": "json_schema", "json_schema": schema})  # not under "schema"
    form["json_schema"]["strict"] = True
    with pytest.raises(RequestError, match="uniqueItems"):
        tiny_api.chat(response_format=form)


def test_min_tokens_holds_as_far_as_the_format_can_go_on(tiny_api):
    (eos,) = tiny_api.llm.model.input_processor.defaults.eos_token_ids
    eager = {"logit_bias": {str(eos): 100}, "seed": 0}
    assert tiny_api.chat(guided_regex="[0-9]+", min_tokens=5, **eager)["usage"]["completion_tokens"] == 6
    jsonschema.validate(json.loads(contents(tiny_api.chat(guided_json=SCHEMA, min_tokens=200, **eager))[0]), SCHEMA)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"guided_regex": "("}, "guided_regex cannot be enforced"),
        ({"guided_regex": r"(\w+\s?){1,200}"}, "guided_regex cannot be enforced: .* too many ways"),
        ({"guided_grammar": "start: T\nT: W{1,200}\nW: /\\w+\\s?/"}, "guided_grammar cannot be enforced"),
        ({"guided_grammar": "root ::= missing"}, "guided_grammar cannot be enforced"),
        ({"guided_json": {"type": "sandwich"}}, "sandwich"),
        ({"guided_json": {"description": "x" * 100_001}}, "limit is 100000"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "one output format"),
        ({"guided_regex": "a", "ignore_eos": True}, "ignore_eos"),
        ({"response_format": {"type": "json_schema"}}, "json_schema is required"),
    ],
)
def test_refusals(tiny_api, body, message):
    with pytest.raises(RequestError, match=message):
        tiny_api.chat(**body)
