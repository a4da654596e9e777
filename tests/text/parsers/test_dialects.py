"""Every dialect's text, split at every position."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.dialects import BOTH, SCHEMA, WRITTEN
from tsllm.settings import TOOL_CALL_PARSERS
from tsllm.text.parsers.assistant import AssistantParser
from tsllm.text.parsers.dialects import CALLS, THINKING
from tsllm.text.parsers.events import EventQueue

SCHEMAS = {"look_up": SCHEMA, "now": None}


def read(pieces, dialect, thinking="think", schemas=SCHEMAS, cut=False, **options):
    parser, queue = AssistantParser(THINKING[thinking], CALLS.get(dialect), schemas, **options), EventQueue()
    for events in (*map(parser.push, pieces), parser.finish(cut=cut)):
        for event in events:
            queue.add(*event)
    return queue.take()


def read_split(text, dialect, *arguments, **options):
    """The thinking, the answer, and the calls with their arguments' text."""
    events = read([text], dialect, *arguments, **options)
    for pieces in (list(text), *([text[:at], text[at:]] for at in range(len(text)))):
        assert read(pieces, dialect, *arguments, **options) == events, pieces
    calls = []
    for kind, piece in events:
        if kind == "call":
            calls.append((piece, ""))
        elif kind == "arguments":
            calls[-1] = calls[-1][0], calls[-1][1] + piece
    return *("".join(piece for kind, piece in events if kind == wanted) for wanted in ("thinking", "text")), calls


def as_text(calls):
    return [(name, json.dumps(arguments, ensure_ascii=False)) for name, arguments in calls]


def test_every_dialect_has_a_setting_and_a_sample():
    assert sorted(CALLS) == sorted(TOOL_CALL_PARSERS) == sorted(WRITTEN)


@pytest.mark.parametrize("dialect", CALLS)
def test_thinking_text_and_calls(dialect):
    text = "" if dialect == "llama3_json" else "On it."
    calls = as_text(BOTH[:1] if dialect == "openai" else BOTH)
    assert read_split(f"<think>\nHm <b>\n</think>\n\n{text}\n{WRITTEN[dialect]}\n", dialect) == ("Hm <b>", text, calls)


@pytest.mark.parametrize("dialect", CALLS)
def test_a_call_that_is_cut_is_never_text_and_never_looks_whole(dialect):
    written, whole = WRITTEN[dialect], as_text(BOTH)
    started = written.index('": {') + 4 if dialect == "llama3_json" else len(CALLS[dialect].markers[0])
    for end in range(started, len(written)):
        events = read([written[:end]], dialect, cut=True)
        assert not [event for event in events if event.kind == "text"], written[:end]
        for (_, arguments), piece in zip(whole, (text for kind, text in events if kind == "arguments"), strict=False):
            assert piece == arguments or not is_json(piece), written[:end]


def is_json(text):
    try:
        json.loads(text)
    except ValueError:
        return False
    return True


@pytest.mark.parametrize("dialect", CALLS)
def test_arguments_stream_as_they_are_written(dialect):
    parser = AssistantParser(None, CALLS[dialect], SCHEMAS)
    events = parser.push(WRITTEN[dialect].partition("0042")[0] + "00")
    assert events == [("call", "look_up"), ("arguments", '{"code": "00')]


texts = st.text("ab \"'\\\n<>/{}[],:=0é😀", max_size=12)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=6,
)
TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


@settings(max_examples=600)
@given(st.sampled_from(list(CALLS)), st.dictionaries(st.sampled_from(["a", "b_2", "name"]), values), st.data())
def test_what_a_dialect_writes_it_reads_back(dialect, arguments, data):
    schemas = {"f": {"properties": {key: {"type": TYPES.get(type(value), "null")} for key, value in arguments.items()}}}
    text = CALLS[dialect].write([("f", arguments)])
    at = data.draw(st.integers(0, len(text)))
    expected = [("call", "f"), ("arguments", json.dumps(arguments, ensure_ascii=False))]
    assert read([text[:at], text[at:]], dialect, schemas=schemas) == expected


@settings(max_examples=600)
@given(st.sampled_from(list(CALLS)), st.sampled_from(list(THINKING)), st.booleans(), st.data())
def test_a_damaged_reply_reads_the_same_however_it_is_split(dialect, thinking, cut, data):
    style = THINKING[thinking]
    text = f"{style.open}Hm{style.close}{style.after}{WRITTEN[dialect]}{style.answer}Done"
    for _ in range(data.draw(st.integers(1, 3))):
        at = data.draw(st.integers(0, len(text)))
        text = text[:at] + data.draw(texts) + text[at + data.draw(st.integers(0, 20)) :]
    assert read(list(text), dialect, thinking, cut=cut) == read([text], dialect, thinking, cut=cut)


NOW = '{"name": "now", "arguments": {}}'
CODE = '{"code": "1"}'


@pytest.mark.parametrize(
    ("dialect", "text", "answer", "calls"),
    [
        ("hermes", " <thin ice> a <tool \n", None, []),
        ("hermes", "Write <tool_call> and then JSON.", None, []),
        ("hermes", f"Sure. <tool_call>{NOW}</tool_call> Done", "Sure. Done", [("now", "{}")]),
        ("hermes", '<tool_call>{"name": "other"}</tool_call>', "", [("other", "{}")]),
        ("hermes", '<tool_call>{"arguments": {"code": 1}, "name": "look_up"}', "", [("look_up", CODE)]),
        ("hermes", r'<tool_call>{"name": "look_up", "arguments": "{\"code\": 1}"}', "", [("look_up", CODE)]),
        ("hermes", '<tool_call>{"name": "look_up", "arguments": {"code": "1",}\n</tool_call>', "", [("look_up", CODE)]),
        (
            "hermes",
            '<tool_call>{"name": "f", "arguments": {"x": "</tool_call>"}}',
            "",
            [("f", '{"x": "</tool_call>"}')],
        ),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"x": ?}}</tool_call>', "", [("f", '{"x": ?}}')]),
        (
            "hermes",
            r'<tool_call>{"name": "f", "arguments": {"x": "\ud83d\ude00\ud83d\d"}}',
            "",
            [("f", r'{"x": "😀�\\d"}')],
        ),
        ("hermes", NOW, "", [("now", "{}")]),
        ("llama3_json", '{"answer": 42}', None, []),
        ("llama3_json", '{"name": "Bob", "parameters": {}}', None, []),
        ("llama3_json", '{"name": "now", "age": 3}', None, []),
        ("llama3_json", f"[1, 2] or {NOW}", None, []),
        ("llama3_json", '<|python_tag|>{"type": "function", "name": "now", "parameters": {}}', "", [("now", "{}")]),
        ("granite", f"<tool_call>[{NOW}]", "", [("now", "{}")]),
        ("phi4_mini_json", f"functools[{NOW}]", "", [("now", "{}")]),
        ("mistral", f"Sure[TOOL_CALLS]look_up{CODE}", "Sure", [("look_up", CODE)]),
        (
            "lfm2",
            "<|tool_call_start|>[f(x='it's', y=(1, None))]<|tool_call_end|>Done.",
            "Done.",
            [("f", '{"x": "it\'s", "y": [1, null]}')],
        ),
        ("qwen3_xml", "<function=look_up><parameter=code>1</parameter></function>", "", [("look_up", CODE)]),
        (
            "qwen3_xml",
            "<function=look_up>\n<parameter=code>\n  a</parameter>b\n\n</parameter>\n</function>",
            "",
            [("look_up", r'{"code": "  a</parameter>b\n"}')],
        ),
    ],
)
def test_what_models_also_write(dialect, text, answer, calls):
    assert read_split(text, dialect) == ("", text if answer is None else answer, calls)


@pytest.mark.parametrize(
    ("thinking", "text"),
    [
        ("think", "\n<think>Hm.</think>\n\nYes."),
        ("think", "<think>Hm.</think>\n</think>\nYes."),
        ("mistral", "[THINK]Hm.[/THINK]Yes."),
        ("gemma4", "<|channel>thought\nHm.\n<channel|>Yes."),
        ("granite", "<think>Hm.</think><response>Yes.</response>"),
        ("command", "<|START_THINKING|>Hm.<|END_THINKING|><|START_RESPONSE|>Yes.<|END_RESPONSE|>"),
        ("harmony", "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes."),
        ("harmony", "<|channel|>analysis<|message|>Hm.<|end|><|channel|>final <|constrain|>json<|message|>Yes.<|end|>"),
    ],
)
def test_thinking_is_kept_from_the_answer(thinking, text):
    assert read_split(text, None, thinking) == ("Hm.", "Yes.", [])
    opened = text.strip().removeprefix(THINKING[thinking].open)
    assert read_split(opened, None, thinking, is_thinking=True) == ("Hm.", "Yes.", [])


def test_thinking_that_never_ends_or_that_comes_late():
    assert read_split("<think>never ends </thi", "hermes", cut=True) == ("never ends </thi", "", [])
    assert read_split(f"<think><tool_call>{NOW}</think>No", "hermes") == (f"<tool_call>{NOW}", "No", [])
    assert read_split("Use <think> tags.", None) == ("", "Use <think> tags.", [])


@pytest.mark.parametrize(
    "head",
    [
        " to=functions.now<|channel|>commentary json<|message|>",
        "<|channel|>commentary to=functions.now<|message|>",
        "<|channel|>analysis to=functions.now code<|message|>",
    ],
)
def test_harmony_calls_after_a_preamble(head):
    text = f"<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant{head}{{}}<|call|>"
    assert read_split(text, "openai", "harmony") == ("", "Wait.", [("now", "{}")])


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "42", "42"),
        ({"type": "string"}, "true", "true"),
        ({"type": "string"}, '{"a": 1}', '{"a": 1}'),
        ({"type": "integer"}, "007", 7),
        ({"type": "integer"}, "3.0", 3),
        ({"type": "integer"}, "many", "many"),
        ({"type": "number"}, "1e3", 1000.0),
        ({"type": "number"}, "1e999", "1e999"),
        ({"type": "boolean"}, "False", False),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/zip"}, "12345", "12345"),
        ({"$ref": "#/properties/x"}, "5", 5),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "Nonesuch", "Nonesuch"),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"type": ["string", "integer"]}, "0042", "0042"),
        ({"type": "array", "items": {"$ref": "#/$defs/zip"}}, "[12345, '0042']", ["12345", "0042"]),
        ({"properties": {"n": {"type": "integer"}}}, '{"n": "5"}', {"n": 5}),
        ({}, "[1]", [1]),
        ({}, "0042", "0042"),
    ],
)
def test_arguments_take_the_types_of_the_schema(schema, written, value):
    schemas = {"f": {"properties": {"x": schema}, "$defs": {"zip": {"type": "string"}}}}
    text = f"<tool_call>f\n<arg_key>x</arg_key>\n<arg_value>{written}</arg_value>\n</tool_call>"
    ((_, arguments),) = read_split(text, "glm45", "think", schemas)[2]
    assert json.dumps(json.loads(arguments)) == json.dumps({"x": value})


def test_nesting_past_the_limit_is_passed_on_as_it_is():
    events = read(['<tool_call>{"name": "f", "arguments": {"x": ' + "[" * 5000], "hermes")
    assert events[0] == ("call", "f") and events[1].text.count("[") > 4900
