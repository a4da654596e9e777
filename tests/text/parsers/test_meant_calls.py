"""Calls that a model means, and calls that it only shows: in every dialect, and however the text is split."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.dialects import SCHEMA, WRITTEN
from tsllm.text.parsers.assistant import AssistantParser
from tsllm.text.parsers.dialects import CALLS, THINKING
from tsllm.text.parsers.events import EventQueue

SCHEMAS = {"look_up": SCHEMA, "now": None}
ARGUMENTS = {"code": "0042", "days": 3}
MADE = [("look_up", ARGUMENTS)]
TAGGED = [name for name, calls in CALLS.items() if calls.pairs and calls.pairs.after]
MARKED = [name for name in CALLS if name != "llama3_json"]  # whose calls may follow text


def style_of(dialect):
    return THINKING[{"openai": "harmony", "gemma4": "gemma4", "command": "command"}.get(dialect, "think")]


def events_of(pieces, dialect, cut=False):
    parser, queue = AssistantParser(style_of(dialect), CALLS[dialect], SCHEMAS), EventQueue()
    for events in (*map(parser.push, pieces), parser.finish(cut=cut)):
        for event in events:
            queue.add(*event)
    events = queue.take()
    assert len(parser.call_ids) == sum(event.kind == "call" for event in events)
    return events


def read(text, dialect, cut=False):
    """The thinking, the answer and the calls."""
    events = events_of([text], dialect, cut)
    for size in (1, 2, 7):
        assert events_of([text[at : at + size] for at in range(0, len(text), size)], dialect, cut) == events
    names, arguments = ([piece for kind, piece in events if kind == wanted] for wanted in ("call", "arguments"))
    texts = ("".join(piece for kind, piece in events if kind == wanted) for wanted in ("thinking", "text"))
    return *texts, list(zip(names, map(json.loads, arguments), strict=True))


def call(dialect, name="look_up", **arguments):
    return CALLS[dialect].write([(name, arguments or ARGUMENTS)])


@pytest.mark.parametrize("dialect", CALLS)
def test_a_call_in_thinking_that_no_answer_follows_is_made(dialect):
    style, made, draft = style_of(dialect), call(dialect), call(dialect, code="draft")
    start = f"{style.open}Hm.\n\n{style.after}"
    assert read(f"{start}{made}\n", dialect) == ("Hm.", "", MADE)
    assert read(f"{style.open}I will write {made}", dialect) == ("I will write", "", MADE)
    assert read(f"{start}{made}\n{style.close}\n", dialect) == ("Hm.", "", MADE)
    assert read(f"{start}{made}\nNow I wait.", dialect) == ("Hm.", "Now I wait.", MADE)
    assert read(f"{style.open}{draft}\nNo.\n{made}", dialect) == (f"{draft}\nNo.", "", MADE)
    assert len(read(start + WRITTEN[dialect], dialect)[2]) == (1 if dialect == "openai" else 2)


@pytest.mark.parametrize("dialect", CALLS)
def test_a_call_that_is_only_thought_about_is_thinking(dialect):
    style, made = style_of(dialect), call(dialect)
    begun, closing = made.partition("0042")[0], style.close + style.after
    for thought in (made, f"Maybe:\n{made}\nBut no.", f"It starts\n{begun}"):
        assert read(f"{style.open}{thought}{closing}No.", dialect) == (thought.strip(), "No.", [])
        assert read(f"{style.open}{thought}{closing}{made}", dialect) == (thought.strip(), "", MADE)
        assert read(style.open + thought, dialect, cut=True) == (thought.strip(), "", [])
    for thought in (f"Like this:\n```\n{made}\n```", f"{made}\n{'Hm. ' * 120}Hm.", f"Not `{made}`.", begun.strip()):
        assert read(style.open + thought, dialect) == (thought, "", [])


def test_thinking_streams_on_after_a_call_in_it():
    parser = AssistantParser(THINKING["think"], CALLS["hermes"], SCHEMAS, is_thinking=True)
    thought = f"{call('hermes')}\n{'Hm. ' * 120}Hm."
    assert parser.push(thought) == [("thinking", thought)]


EXAMPLES = [
    "For example:\n```xml\n@\n```\nThat is all.",
    "For example:\n\n~~~\n@\n~~~\n\nThat is all.",
    "For example:\n```\n@\n```",
    "```\n@\n```\nis an example.",
    "````markdown\n```\n\n@\n```\n````\nThat is all.",
    "For example: ```xml\n@\n``` and so on.",
    "1. Write\n   ```\n   Sure.\n\n   @\n   ```\n2. Wait.",
    "For example:\n```\n@\nThat is all.",
    "Write `@` and wait.",
    "Write ``Sure. ` @``",
    "Write @ and wait.",
    'Write "@".',
    "For example:\n\n    @\n\nThat is all.",
    "For example:\n> @\n\nThat is all.",
]


@pytest.mark.parametrize("dialect", CALLS)
def test_an_example_is_text(dialect):
    made = call(dialect)
    for example in (form.replace("@", made) for form in EXAMPLES):
        assert read(example, dialect) == ("", example, [])
        assert read(example, dialect, cut=True) == ("", example, [])
        if dialect in MARKED:
            assert read(f"{example}\n\n{made}", dialect) == ("", example, MADE)
    unknown = f"The form is:\n{call(dialect, 'NAME')}\nwith your own name."
    assert read(unknown, dialect) == ("", unknown, [])


@pytest.mark.parametrize("dialect", MARKED)
def test_a_sentence_about_calls_is_text(dialect):
    syntax = CALLS[dialect]
    heads = [call(dialect, name, code="@").partition("code")[0] for name in ("NAME", "look_up")]
    for mention in (*syntax.markers, *(head.rpartition(">")[0] + ">" for head in heads if ">" in head), *heads):
        for form in ("Each call opens with `@` and goes on.", "Each call opens with @ and goes on (as JSON)."):
            sentence = form.replace("@", mention)
            assert read(sentence, dialect) == ("", sentence, [])
            assert read(f"{sentence}\n{call(dialect)}", dialect) == ("", sentence, MADE)


@pytest.mark.parametrize(
    "text",
    [
        "<function=NAME> opens a call.",
        "<function=look_up> (see above) opens a call.",
        "A call opens with <function=NAME>",
        "调用以<function=NAME>开头。",
        "Write <function=look_up><parameter=code> and then the code.",
    ],
)
def test_a_head_without_arguments_is_text(text):
    assert read(text, "qwen3_xml") == ("", text, [])


@pytest.mark.parametrize("dialect", MARKED)
def test_a_call_that_ends_the_reply_is_made_wherever_it_stands(dialect):
    made = call(dialect)
    for before in ("Let me check:", "A 5` pole.", "```python\nprint(1)", "```\n1\n```", "Use `ls`.", "- one"):
        for space in ("\n", "\n\n", " "):
            assert read(before + space + made, dialect) == ("", before, MADE)
    assert read(f"```xml\n{made}\n```\n", dialect) == ("", "", MADE)
    assert read(f"Sure.\n{call(dialect, 'other', code='x')}\n", dialect) == ("", "Sure.", [("other", {"code": "x"})])


@pytest.mark.parametrize("dialect", CALLS)
def test_prose_after_a_call_is_kept_whole(dialect):
    for after in ("[A link](x)", "```\n1\n```"):
        assert read(f"{call(dialect)}\n{after}", dialect) == ("", after, MADE)


@pytest.mark.parametrize("dialect", TAGGED)
def test_a_closing_tag_may_be_missing(dialect):
    syntax = CALLS[dialect]
    after = syntax.pairs.after
    for arguments in (ARGUMENTS, {"days": 3, "code": "two\nlines"}, {"tags": ["a"], "code": "", "fast": True}):
        made = syntax.write([("look_up", arguments)])
        parts = made.split(after)
        damaged = [
            after.join(parts[:at]) + "\n" + after.join(parts[at:]) for at in range(1, len(parts))
        ]  # each by itself
        damaged += ["\n".join(parts), after.join(parts[:-1]), after.join(parts[:-1]) + after]
        damaged += [made.replace(closer, "") for closer in syntax.closers]
        for text in damaged:
            assert read(text, dialect) == ("", "", [("look_up", arguments)]), text
    twice = syntax.write(MADE * 2).replace(after, "\n")
    assert read(twice, dialect) == ("", "", MADE * 2)


def test_a_closing_quote_may_be_missing():
    text = "<|tool_call_start|>[f(a='it's, b=2, c='x')]<|tool_call_end|>"
    parser = AssistantParser(None, CALLS["lfm2"], {"f": {"properties": {"a": {}, "c": {}}}})
    assert json.loads(parser.push(text)[1].text) == {"a": "it's, b=2", "c": "x"}


@pytest.mark.parametrize("dialect", CALLS)
def test_a_value_may_spell_the_markup(dialect):
    syntax, made = CALLS[dialect], call(dialect).replace('<|"|>', "")  # which Gemma 4 cannot put in a string
    values = [f"See\n```\n{made}\n```\n", f"{made}\nand\n{made}", *(f"a {tag} b\n{tag}\nc" for tag in syntax.tags)]
    if dialect in TAGGED:
        key = syntax.pairs.before
        values += [f"Use `{key('days', is_string=False)}`.", f"a\n{key('other', is_string=True)}b"]
    for value in values:
        calls = [("look_up", {"code": value, "days": 3})] * (1 if dialect == "openai" else 2)
        assert read(syntax.write(calls), dialect) == ("", "", calls), value


def test_a_dialect_that_says_what_is_a_string_is_believed():
    assert read(call("deepseek_v4", "now", a="42", b=42), "deepseek_v4")[2] == [("now", {"a": "42", "b": 42})]


@settings(max_examples=500)
@given(st.sampled_from(list(CALLS)), st.booleans(), st.data())
def test_any_mix_reads_the_same_however_it_is_split_and_loses_no_word(dialect, cut, data):
    style, made = style_of(dialect), call(dialect)
    parts = [
        style.open,
        style.close,
        made,
        call(dialect, "NAME"),
        made[: len(made) // 2],
        "```",
        "`",
        "\n",
        " ",
        "Word",
    ]
    text = "".join(data.draw(st.lists(st.sampled_from(parts), max_size=9)))
    events = events_of([text], dialect, cut)
    assert events_of(list(text), dialect, cut) == events
    if made[: len(made) // 2] not in text.replace(made, "") and "```Word" not in text.replace(" ", ""):
        assert "".join(event.text for event in events).count("Word") == text.count("Word")
