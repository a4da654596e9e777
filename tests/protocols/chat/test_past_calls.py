"""A call goes out through each API, comes back as its client sends it, and is in the prompt as the model wrote it."""

import re

import pytest

from support.dialects import BOTH, REAL_TEMPLATES, SCHEMA, TEMPLATES, TOOLS, WRITTEN
from tsllm.text.parsers.dialects import CALLS

QUESTION = {"role": "user", "content": "Where?"}
PLAIN = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant: "
LOOP = (
    "{{ tools | tojson if tools }}{% for m in messages %}<|im_start|>{{ m.role }} {{ m.tool_call_id }}\n{{ m.content }}"
    "{% if m.tool_calls %}@BEGIN{% for c in m.tool_calls %}@CALL{% endfor %}@END{% endif %}<|im_end|>{% endfor %}"
)
SHOWING_CALLS = [name for name in REAL_TEMPLATES if "tool_calls" in (TEMPLATES / f"{name}.jinja").read_text()]
NINE = "{{ raise_exception('id') if c.id | length != 9 }}"
ARGUMENTS = "{{ c.function.arguments | tojson }}"


def template(call, begin="", end=""):
    return LOOP.replace("@BEGIN", begin).replace("@CALL", call).replace("@END", end)


# Templates that print an id as they are given it, in the likeness of their families', and what their models write.
WITH_IDS = {
    "kimi_k2": (
        template(
            f"<|tool_call_begin|>{{{{ c.id }}}}<|tool_call_argument_begin|>{ARGUMENTS}<|tool_call_end|>",
            "<|tool_calls_section_begin|>",
            "<|tool_calls_section_end|>",
        ),
        CALLS["kimi_k2"].write(BOTH, ["7", "8"]),
        "functions.look_up:7",
    ),
    "mistral_v11": (
        template(f"{NINE}[TOOL_CALLS]{{{{ c.function.name }}}}[CALL_ID]{{{{ c.id }}}}[ARGS]{ARGUMENTS}"),
        CALLS["mistral_v11"].write(BOTH, ["a1B2c3D4e", "z9Y8x7W6v"]),
        "a1B2c3D4e",
    ),
    "mistral": (
        template(
            NINE + '{{ (c.function | tojson)[:-1] }}, "id": "{{ c.id }}"}{{ ", " if not loop.last }}',
            "[TOOL_CALLS][",
            "]",
        ),
        WRITTEN["mistral"].replace("]}}", ']}, "id": "a1B2c3D4e"}').replace("{}}", '{}, "id": "z9Y8x7W6v"}'),
        "a1B2c3D4e",
    ),
}


def through_chat(api):
    message = api.chat(messages=[QUESTION], tools=TOOLS, reasoning_effort="none")["choices"][0]["message"]
    ids = [call["id"] for call in message["tool_calls"]]
    results = [{"role": "tool", "tool_call_id": own, "content": f"result{n}"} for n, own in enumerate(ids)]
    return ids, api.prompt_of("v1/chat/completions", messages=[QUESTION, message, *results[::-1]], tools=TOOLS)


def through_responses(api):
    tools = [tool["function"] | {"type": "function"} for tool in TOOLS]
    events = api.post("v1/responses", input=[QUESTION], tools=tools, reasoning={"effort": "none"}, stream=True)
    ids = [event["item"]["call_id"] for event in events if event["type"] == "response.output_item.added"]
    results = [{"type": "function_call_output", "call_id": own, "output": f"result{n}"} for n, own in enumerate(ids)]
    history = [QUESTION, *events[-1]["response"]["output"], *results[::-1]]
    return ids, api.prompt_of("v1/responses", input=history, tools=tools)


def through_messages(api):
    tools = [{"name": "look_up", "input_schema": SCHEMA}, {"name": "now", "input_schema": {"type": "object"}}]
    options = {"tools": tools, "max_tokens": 999, "thinking": {"type": "disabled"}}
    content = api.post("v1/messages", messages=[QUESTION], **options)["content"]
    ids = [block["id"] for block in content]
    results = [{"type": "tool_result", "tool_use_id": own, "content": f"result{n}"} for n, own in enumerate(ids)]
    history = [QUESTION, {"role": "assistant", "content": content}, {"role": "user", "content": results[::-1]}]
    return ids, api.prompt_of("v1/messages", messages=history, **options)


def prompts_after(api, say, written):
    say(api, written)
    for through in (through_chat, through_responses, through_messages):
        ids, prompt = through(api)
        assert len(set(ids)) == len(ids) and all(re.fullmatch(r"[A-Za-z0-9_-]{1,40}", own) for own in ids)
        assert re.findall(r"result\d", prompt) == [f"result{n}" for n in range(len(ids))]
        yield prompt


@pytest.mark.parametrize("dialect", CALLS)
def test_with_a_template_that_drops_calls(model_with, say, dialect):
    # Of the quotes that LFM2 and Gemma 4 may choose, those that their grammars allow.
    written = CALLS[dialect].write(BOTH) if dialect in ("lfm2", "gemma4") else WRITTEN[dialect]
    api = model_with(PLAIN, written, {"tool_call_parser": dialect})
    assert all(written in prompt for prompt in prompts_after(api, say, written))


@pytest.mark.parametrize("dialect", WITH_IDS)
def test_with_a_template_that_prints_ids(model_with, say, dialect):
    source, written, first_id = WITH_IDS[dialect]
    api = model_with(source, written)
    assert api.llm.model.chat_format.dialect.name == dialect
    for prompt in prompts_after(api, say, written):
        assert written in prompt and f"tool {first_id}\nresult0" in prompt
    assert not set(through_chat(api)[0]) & set(through_chat(api)[0])  # though the model wrote the same ids again


def test_kimi_gets_ids_of_its_own_form_for_calls_from_elsewhere(model_with):
    def turn(call_id):
        made = {"id": call_id, "function": {"name": "now", "arguments": "{}"}}
        return {"role": "assistant", "tool_calls": [made]}, {"role": "tool", "tool_call_id": call_id, "content": "Ok"}

    messages = [QUESTION, *turn("call_a"), *turn("call_a"), *turn("functions.now:5")]
    prompt = model_with(WITH_IDS["kimi_k2"][0]).prompt_of("v1/chat/completions", messages=messages)
    assert re.findall(r"functions\.now:(\d)", prompt) == list("001155")


@pytest.mark.parametrize("name", SHOWING_CALLS)
def test_with_a_real_template(model_with, say, name):
    """A model writes what its template showed it in training, so that is the oracle."""
    source = (TEMPLATES / f"{name}.jinja").read_text()
    api = model_with(source)
    chat_format = api.llm.model.chat_format
    syntax = chat_format.dialect.calls
    made = {"id": "a1B2c3D4e", "type": "function", "function": {"name": "look_up", "arguments": BOTH[0][1]}}
    turn = chat_format.prompt([QUESTION, {"role": "assistant", "content": "", "tool_calls": [made]}]).text
    turn = turn.partition("Where?")[2]
    start = min(at for marker in (*syntax.markers, '{"name"') if (at := turn.find(marker)) >= 0)
    end = max(turn.rfind(closer) + len(closer) for closer in syntax.closers) if syntax.closers else turn.rfind("}") + 1
    assert all(turn[start:end] in prompt for prompt in prompts_after(api, say, turn[start:end]))
