"""Calls, formats and thinking together. On random weights only a grammar can make them right."""

import json

import jsonschema
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletionChunk

from support.dialects import BOTH, TOOLS, WRITTEN
from tsllm import LLM
from tsllm.errors import ModelError, RequestError
from tsllm.protocols.hooks import Hooks
from tsllm.text.parsers.dialects import CALLS, THINKING

PLAIN = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant: "
FORECAST = {
    "type": "object",
    "properties": {
        "unit": {"$ref": "#/$defs/unit"},
        "note": {"anyOf": [{"const": "dry"}, {"type": "null"}]},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "units": {"type": "array", "items": {"$ref": "#/$defs/unit"}, "maxItems": 2},
    },
    "required": ["days"],
    "$defs": {"unit": {"enum": ["°C", "42"]}},
}
ZIP = {"type": "object", "properties": {"zip": {"type": "string", "pattern": "^[0-9]{4}$"}}, "required": ["zip"]}
SCHEMAS = {"forecast": FORECAST, "zip": ZIP, "now": {"const": {}}}
BOUNDED = [
    {"type": "function", "function": {"name": name, "parameters": SCHEMAS[name]}} for name in ("forecast", "zip")
]
BOUNDED.append(TOOLS[1])
STRICT = [tool | {"function": tool["function"] | {"strict": True}} for tool in TOOLS]
CHOICE = {"guided_choice": ["yes", "no"]}


def calls_of(choice):
    functions = [call["function"] for call in choice["message"].get("tool_calls", ())]
    return [(function["name"], json.loads(function["arguments"])) for function in functions]


@pytest.mark.parametrize("dialect", CALLS)
def test_a_grammar_speaks_each_dialect(model_with, say, dialect):
    api = model_with(PLAIN, WRITTEN[dialect], {"tool_call_parser": dialect})
    reply = api.chat(tools=BOUNDED, tool_choice="required", n=8, seed=0, temperature=5, reasoning_effort="none")
    assert {(choice["finish_reason"], choice["message"]["content"]) for choice in reply["choices"]} == {
        ("tool_calls", None)
    }
    calls = [call for choice in reply["choices"] for call in calls_of(choice)]
    assert len({name for name, _ in calls}) > 1
    for name, arguments in calls:
        jsonschema.validate(arguments, SCHEMAS[name])

    expected = BOTH[:1] if dialect == "openai" else BOTH
    for options, start in (({"tool_choice": "required"}, ""), ({}, "" if dialect == "llama3_json" else "On it. ")):
        say(api, start + CALLS[dialect].write(expected))
        assert calls_of(api.chat(tools=STRICT, **options)["choices"][0]) == expected
    say(api, CALLS[dialect].write([("look_up", {"days": 1})]))
    with pytest.raises(AssertionError, match="is banned"):
        api.chat(tools=STRICT)


@pytest.mark.parametrize(
    ("options", "names", "several"),
    [
        ({"tool_choice": "required"}, set(SCHEMAS), True),
        ({"tool_choice": "required", "parallel_tool_calls": False}, set(SCHEMAS), False),
        ({"tool_choice": {"type": "function", "function": {"name": "zip"}}}, {"zip"}, False),
        (
            {"tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[1:]}}},
            {"now"},
            True,
        ),
    ],
)
def test_which_calls_are_required(make_api, tiny_text, options, names, several):
    reply = make_api(LLM(tiny_text)).chat(tools=BOUNDED, n=16, seed=0, temperature=5, **options)
    turns = [calls_of(choice) for choice in reply["choices"]]
    assert (max(map(len, turns)) > 1) == several
    assert {name for turn in turns for name, _ in turn} == names


def test_a_stream_joins_to_the_whole_reply(xml, say):
    say(xml, f"Why not</think>Sure.\n{WRITTEN['qwen3_xml']}")
    message = xml.chat(tools=TOOLS)["choices"][0]["message"]
    state = ChatCompletionStreamState()
    for chunk in (chunks := xml.chat(tools=TOOLS, stream=True)):
        state.handle_chunk(ChatCompletionChunk.model_validate(chunk))
    joined = state.get_final_completion().choices[0].message
    assert (joined.reasoning_content, joined.content) == (message["reasoning_content"], "Sure.")
    assert [call.function.arguments for call in joined.tool_calls] == [
        call["function"]["arguments"] for call in message["tool_calls"]
    ]
    assert sum("tool_calls" in chunk["choices"][0]["delta"] for chunk in chunks) > 20


def test_calls_that_were_not_asked_for(xml, say, tiny_api):
    say(xml, f"</think>{WRITTEN['qwen3_xml']}")
    assert calls_of(xml.chat(tools=TOOLS, parallel_tool_calls=False)["choices"][0]) == BOTH[:1]
    with pytest.raises(AssertionError, match="is banned"):
        xml.chat(tools=TOOLS, tool_choice="none")
    say(tiny_api, 'No.<tool_call>{"name": "now"}</tool_call>')
    (choice,) = tiny_api.chat(tools=TOOLS, tool_choice="none")["choices"]
    assert (choice["message"]["content"], choice["finish_reason"], calls_of(choice)) == ("No.", "stop", [])
    assert "<tool_call>" in tiny_api.chat()["choices"][0]["message"]["content"]


@pytest.mark.parametrize("style", THINKING)
def test_a_format_applies_after_the_thinking(model_with, say, style):
    thinking = THINKING[style]
    written = f"{thinking.open}Hm, {{maybe}}.{thinking.close}{thinking.after or chr(10)}{thinking.answer}yes"
    markers = "".join((written, *thinking.frame_markers))
    api = model_with(f"{markers}{PLAIN}")
    say(api, written)
    message = api.chat(**CHOICE)["choices"][0]["message"]
    assert (message["reasoning_content"], message["content"]) == ("Hm, {maybe}.", "yes")
    for wrong in (written.removesuffix("yes") + "maybe", f"{thinking.open}Hm"):
        say(api, wrong)
        with pytest.raises(AssertionError, match="is banned"):
            api.chat(**CHOICE)


def test_a_budget_ends_the_thinking_of_a_model_that_would_go_on(xml):
    options = {"thinking_token_budget": 5, "n": 4, "seed": 1}
    reply = xml.chat(**CHOICE, **options)
    assert {choice["message"]["content"] for choice in reply["choices"]} <= {"yes", "no"}
    assert reply["usage"]["completion_tokens_details"]["reasoning_tokens"] == 4 * (5 + 1)
    assert all(map(calls_of, xml.chat(tools=BOUNDED, tool_choice="required", **options)["choices"]))


def test_a_format_beside_auto_tools_allows_either(xml, say):
    options = {"tools": TOOLS, "response_format": {"type": "json_object"}}
    say(xml, f"Hm.</think>\n\n{WRITTEN['qwen3_xml']}")
    assert calls_of(xml.chat(**options)["choices"][0]) == BOTH
    say(xml, 'Hm.</think>{"code": "<function=now>"}')
    assert xml.chat(**options)["choices"][0]["message"]["content"] == '{"code": "<function=now>"}'
    say(xml, "Hm.</think>Prose")
    with pytest.raises(AssertionError, match="is banned"):
        xml.chat(**options)


def test_stop_strings_wait_for_the_answer(xml, say):
    say(xml, "One.\nTwo.</think>\n\nYes.\nNo.")
    message = xml.chat(stop="\n")["choices"][0]["message"]
    assert (message["reasoning_content"], message["content"]) == ("One.\nTwo.", "Yes.")
    assert xml.chat(stop="</think>")["choices"][0]["message"]["content"] == ""


def test_reasoning_tokens_are_counted_also_when_a_handler_edits_the_reply(xml, say):
    class Editor:
        def edit_reply(self, text):
            return text + "!"

    say(xml, "Hm.</think>Yes")
    plain = xml.chat()["usage"]["completion_tokens_details"]
    xml.service.served.hooks = Hooks(Editor())
    edited = xml.chat()
    assert edited["choices"][0]["message"]["content"] == "Yes!"
    assert plain == edited["usage"]["completion_tokens_details"] == {"reasoning_tokens": 4}


def test_a_prediction_says_why_it_has_no_answer(xml, say):
    say(xml, "Hm, hm.</think>Yes")
    item = {"messages": [{"role": "user", "content": "Hi"}]}
    cut, whole = xml.post(instances=[item | {"max_tokens": 3}, item])["predictions"]
    assert whole == "Yes"
    assert "thought for 3 tokens" in cut["error"]["message"]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"tool_choice": "required"}, "no tools"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "other"}}}, "'other'"),
        (
            {
                "tools": [
                    {
                        "type": "function",
                        "function": {
                            "name": "f",
                            "strict": True,
                            "parameters": {"properties": {"a": {"type": "array", "uniqueItems": True}}},
                        },
                    }
                ]
            },
            "uniqueItems",
        ),
    ],
)
def test_refusals(xml, body, message):
    with pytest.raises(RequestError, match=message):
        xml.chat(**body)


def answer_of(choice):
    return choice["message"]["content"], calls_of(choice)


@pytest.mark.parametrize("dialect", ["hermes", "qwen3_xml", "glm47", "openai"])
def test_a_grammar_makes_no_call_of_an_example(model_with, say, dialect):
    syntax = CALLS[dialect]
    api = model_with(PLAIN, WRITTEN[dialect], {"tool_call_parser": dialect})
    example, marker = syntax.write([("NAME", {"key": "value"})]), syntax.markers[0]
    texts = [
        f"Like this:\n```\n{example}\n```\nSee?",
        f"Write `{example}`.",
        f"Write {example} now.",
        f"It opens with {marker}NAME and ends.",
    ]
    for text in texts + [f"{marker} opens a call."] * marker.endswith(">"):
        say(api, text)
        assert answer_of(api.chat(tools=STRICT)["choices"][0]) == (text, [])
        say(api, f"{text}\n{syntax.write([('look_up', {'days': 1})])}")
        with pytest.raises(AssertionError, match="is banned"):
            api.chat(tools=STRICT)


def test_a_call_that_no_grammar_constrained_keeps_to_strict_and_allowed_tools(xml, say):
    write = CALLS["qwen3_xml"].write
    only_now = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS[1:]}}
    good, bad = [("look_up", {"days": 1, "code": "1"})], [("look_up", {"days": 1})]
    for form in ("Hm.\n@", "</think>I will write @", "</think>```xml\n@\n```"):
        for calls, options, expected in (
            (bad, {"tools": TOOLS}, bad),
            (good, {"tools": STRICT}, good),
            (bad, {"tools": STRICT}, []),
            (good, {"tools": TOOLS, "tool_choice": only_now}, []),
        ):
            say(xml, form.replace("@", write(calls)))
            (choice,) = xml.chat(**options)["choices"]
            assert (calls_of(choice), choice["finish_reason"]) == (expected, "tool_calls" if expected else "stop")
    say(xml, '</think><tool_call>{"name": "look_up", "arguments": {"days": 1}}</tool_call>')
    with pytest.raises(AssertionError, match="is banned"):
        xml.chat(tools=STRICT)


def test_a_bare_call_keeps_to_strict_tools_however_it_starts(model_with, say):
    api = model_with(PLAIN, settings={"tool_call_parser": "llama3_json"})
    for arguments, count in (({"code": "1"}, 1), ({"days": 1}, 0)):
        say(api, json.dumps({"type": "function", "name": "look_up", "parameters": arguments}))
        assert len(calls_of(api.chat(tools=STRICT)["choices"][0])) == count


def test_hundreds_of_tools_can_be_enforced(model_with, say):
    names = "{% for tool in tools or () %}{{ tool.function.name }} {% endfor %}"
    api = model_with(names + PLAIN, settings={"tool_call_parser": "qwen3_xml"})
    schema = {"properties": {"code": {"type": "string", "description": "Some words. " * 40}}}
    tools = [{"type": "function", "function": {"name": f"t{n}", "parameters": schema}} for n in range(300)]
    say(api, CALLS["qwen3_xml"].write([("t299", {"code": "1"})]))
    assert calls_of(api.chat(tools=tools, tool_choice="required")["choices"][0]) == [("t299", {"code": "1"})]


SHIPPED = {
    "start_anchor": "assistant: ",
    "fields": {
        "thinking": {"open": "<|muse|>", "close": "<|/muse|>"},
        "tool_calls": {
            "open_pattern": r"<\|do\|>(?P<name>\w+)\n",
            "close": "<|done|>",
            "repeats": True,
            "content": "kv-lines",
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {},
    },
}


def test_a_shipped_response_template_tells_calls_from_examples_too(model_with, say):
    made, expected = "<|do|>look_up\ncode: 0042<|done|>", [("look_up", {"code": "0042"})]
    api = model_with(PLAIN, f"<|muse|><|/muse|>{made}", response_template=SHIPPED)
    example, mention = f"Like this:\n```\n{made}\n```\nSee?", "Write `<|do|>NAME\n` first."
    for text, thought, answer in (
        (f"<|muse|>Hm.\n{made}\n", "Hm.", (None, expected)),
        (f"<|muse|>Hm.\n{made}<|/muse|>No.", f"Hm.\n{made}", ("No.", [])),
        (example, None, (example, [])),
        (f"{mention}\n{made}{made}", None, (mention, expected * 2)),
    ):
        say(api, text)
        (choice,) = api.chat(tools=TOOLS)["choices"]
        assert (choice["message"].get("reasoning_content"), answer_of(choice)) == (thought, answer)
    assert calls_of(api.chat(tools=STRICT)["choices"][0]) == expected * 2
    say(api, "<|do|>look_up\ndays: 1<|done|>")
    with pytest.raises(RequestError, match=r"^The model's call to 'look_up' breaks strict"):
        api.chat(tools=STRICT)


def test_a_response_template_that_cannot_be_run_is_refused(model_with):
    spec = SHIPPED | {"fields": {"content": {"content": "unheard-of"}}}
    with pytest.raises(ModelError, match=r"response_template.*unheard-of.*tool_call_parser"):
        model_with(PLAIN, response_template=spec)
    assert model_with(PLAIN, settings={"tool_call_parser": "hermes"}, response_template=spec).chat(max_tokens=1)
