"""Wherever a text splits, what comes out is the same."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tsllm.text.assistant import AssistantParser
from tsllm.text.markers import MarkerScanner
from tsllm.text.tool_calls import FORMATS, format_for


@settings(max_examples=500)
@given(st.lists(st.text("abc", max_size=4)), st.lists(st.text("abc", min_size=1, max_size=4), max_size=3))
def test_text_ends_at_the_first_stop_string_or_is_all_released(pieces, stops):
    text = "".join(pieces)
    end = next((end for end in range(len(text) + 1) if text[:end].endswith(tuple(stops))), None)
    expected = text if end is None else text[: end - max(len(stop) for stop in stops if text[:end].endswith(stop))]
    scanner, shown = MarkerScanner(stops), ""
    for piece in pieces:
        clear, marker, _ = scanner.push(piece)
        shown += clear
        if marker:
            break
    assert shown + scanner.flush() == expected


def test_only_what_may_be_a_stop_string_is_held():
    assert MarkerScanner(["END"]).push("An E is not EN") == ("An E is not ", None, "")


def parse(form, pieces, **options):
    parser = AssistantParser(FORMATS[form], {"f", "g"}, **options)
    parts = [*map(parser.push, pieces), parser.push("", last=True)]
    calls = [(call.name, json.loads(call.arguments)) for part in parts for call in part.calls]
    return "".join(part.reasoning for part in parts), "".join(part.content for part in parts), calls


F, G = '{"name": "f", "arguments": {"x": "</tool_call>é"}}', '{"name": "g", "parameters": {}}'
BOTH = [("f", {"x": "</tool_call>é"}), ("g", {})]


@pytest.mark.parametrize(
    ("form", "text", "expected"),
    [
        ("hermes", f"On it.\n<tool_call>\n{F}\n</tool_call>\n<tool_call>{G}</tool_call>", ("", "On it.", BOTH)),
        ("hermes", f"<think>Hm <b></think>\n\n<tool_call>{G}</tool_call> Done", ("Hm <b>", "Done", BOTH[1:])),
        ("hermes", "<think>never ends </thi", ("never ends </thi", "", [])),
        ("hermes", " <thin ice> a <tool \n", None),
        ("hermes", 'Cut <tool_call>{"name": "f", "argu', None),
        ("hermes", '<tool_call>{"name": "unknown", "arguments": {}}</tool_call>', None),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"x": NaN}}</tool_call>', None),
        ("llama3_json", f"{F}; {G}", ("", "", BOTH)),
        ("llama3_json", f"<|python_tag|>{G}", ("", "", BOTH[1:])),
        ("llama3_json", '{"answer": 42}', None),
        ("mistral", f"[TOOL_CALLS] [{F}, {G}]", ("", "", BOTH)),
        (
            "mistral",
            'Sure[TOOL_CALLS]f[ARGS]{"x": "</tool_call>é"}[TOOL_CALLS]g[CALL_ID]a1[ARGS]{}',
            ("", "Sure", BOTH),
        ),
    ],
)
def test_thinking_answer_and_calls(form, text, expected):
    for pieces in (list(text), *([text[:at], text[at:]] for at in range(len(text) + 1))):
        assert parse(form, pieces) == (expected or ("", text, []))


def test_thinking_that_the_template_opened():
    assert parse("hermes", ["so</think", ">\nYes"], thinking=True) == ("so", "Yes", [])


def test_the_format_follows_the_template():
    templates = {"mistral": "[TOOL_CALLS]", "llama3_json": "<|start_header_id|> tools", "hermes": "<tool_call>"}
    assert all(format_for(template) is FORMATS[name] for name, template in templates.items())
