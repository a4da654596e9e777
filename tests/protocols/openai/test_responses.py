"""The Responses API, against the openai package's own types."""

import json

import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from support.dialects import ARGUMENTS, SCHEMA, WRITTEN
from support.replies import named_events
from tsllm.errors import RequestError
from tsllm.protocols.http.body import Call

TOOLS = [{"type": "function", "name": "look_up", "parameters": SCHEMA}, {"type": "function", "name": "now"}]
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
TURN = f"Why not</think>Sure.\n{WRITTEN['qwen3_xml']}"


def respond(api, **body):
    return api.post("v1/responses", **{"input": "Hi"} | body)


def without_ids(output):
    return [{key: value for key, value in item.items() if key not in ("id", "call_id")} for item in output]


def test_a_response_is_its_stream_joined(xml, say):
    say(xml, TURN)
    whole, events = respond(xml, tools=TOOLS), respond(xml, tools=TOOLS, stream=True)
    response = Response.model_validate(whole)
    assert [item.type for item in response.output] == ["reasoning", "message", "function_call", "function_call"]
    assert (response.status, response.output[0].content[0].text, response.output_text) == (
        "completed",
        "Why not",
        "Sure.",
    )
    assert json.loads(response.output[2].arguments) == ARGUMENTS
    assert response.usage.output_tokens_details.reasoning_tokens == len("Why not") + 1

    assert [EVENT.validate_python(event).sequence_number for event in events] == list(range(len(events)))
    assert (events[0]["type"], events[-1]["type"]) == ("response.created", "response.completed")
    final = events[-1]["response"]
    assert without_ids(final["output"]) == without_ids(whole["output"])
    assert final["output"] == [event["item"] for event in events if event["type"] == "response.output_item.done"]
    for item in final["output"]:
        pieces = [event["delta"] for event in events if "delta" in event and event["item_id"] == item["id"]]
        assert "".join(pieces) == item.get("arguments", item.get("content", [{}])[0].get("text"))
    assert final["usage"]["input_tokens_details"]["cached_tokens"] > 0


def test_its_output_comes_back_as_the_same_prompt_as_a_chats(xml, say):
    say(xml, TURN)
    output, message = (
        respond(xml, tools=TOOLS)["output"],
        xml.chat(tools=[as_chat(tool) for tool in TOOLS])["choices"][0]["message"],
    )
    question = {"role": "user", "content": "Hi"}
    outputs = [
        {"type": "function_call_output", "call_id": item["call_id"], "output": item["name"]} for item in output[2:]
    ]
    results = [
        {"role": "tool", "tool_call_id": c["id"], "content": c["function"]["name"]} for c in message["tool_calls"]
    ]
    chat = [{"role": "system", "content": "Be brief."}, question, message, *results]
    prompt = xml.prompt_of("v1/responses", instructions="Be brief.", input=[question, *output, *outputs[::-1]])
    assert prompt == xml.prompt_of("v1/chat/completions", messages=chat)
    assert "<think>Why not</think>Sure.<tool_call>" in prompt


def as_chat(tool):
    return {"type": "function", "function": {key: value for key, value in tool.items() if key != "type"}}


def test_formats_effort_limits_and_stops(xml, say):
    off = {"reasoning": {"effort": "none"}}
    form = {"type": "json_schema", "name": "n", "strict": True, "schema": {"enum": [1, 2]}}
    assert Response.model_validate(respond(xml, text={"format": form}, **off)).output_text in ("1", "2")
    assert (
        respond(xml, tools=TOOLS, tool_choice={"type": "function", "name": "now"}, **off)["output"][0]["name"] == "now"
    )
    say(xml, "One. Two.")
    assert Response.model_validate(respond(xml, stop=[" "], **off)).output_text == "One."
    last = respond(xml, max_output_tokens=2, stream=True, **off)[-1]
    assert (last["type"], last["response"]["incomplete_details"]) == (
        "response.incomplete",
        {"reason": "max_output_tokens"},
    )
    assert last["response"]["output"][0]["status"] == "incomplete"


def test_the_shape_of_what_codex_sends(xml, say):
    patch = {
        "type": "custom",
        "name": "patch",
        "format": {"type": "grammar", "syntax": "lark", "definition": "start: X"},
    }
    body = {
        "input": [
            {"type": "message", "id": "m", "role": "developer", "content": [{"type": "input_text", "text": "Hi"}]}
        ],
        "tools": [
            {"type": "namespace", "name": "goals", "description": "Of goals.", "tools": [TOOLS[1] | {"strict": False}]},
            patch,
            {"type": "web_search", "external_web_access": False},
        ],
        "reasoning": {"summary": "auto"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "k",
        "client_metadata": {"thread_id": "t"},
    }
    calls = "<function=goals__now></function><function=patch><parameter=input>\n+a\n</parameter></function>"
    say(xml, f"</think>{calls}")
    events = list(map(EVENT.validate_python, respond(xml, **body, stream=True)[:-1][2:]))
    first, second = (event.item for event in events if event.type == "response.output_item.done")
    assert (first.namespace, first.name, second.type, second.input) == ("goals", "now", "custom_tool_call", "+a")
    body["input"] += [
        first.to_dict(),
        second.to_dict(),
        {"type": "custom_tool_call_output", "call_id": "c", "output": "Ok"},
    ]
    prompt = xml.prompt_of("v1/responses", **body)
    assert all(text in prompt for text in ("Of goals.", "start: X", "<function=goals__now>", "+a", "Ok"))


HOSTED = [
    {"type": kind}
    for kind in ("web_search", "web_search_preview_2025_03_11", "file_search", "code_interpreter", "mcp", "tool_search")
]


def test_hosted_tools_are_left_out(xml):
    def prompt(**body):
        return xml.prompt_of("v1/responses", **{"input": "Hi"} | body)

    assert prompt(tools=HOSTED) == prompt()
    assert prompt(tools=[*HOSTED, *TOOLS], tool_choice="required") == prompt(tools=TOOLS)
    assert prompt(input=[{"type": "web_search_call", "id": "w"}, {"role": "user", "content": "Hi"}]) == prompt()
    allowed = {"type": "allowed_tools", "mode": "required", "tools": [HOSTED[0], TOOLS[1]]}
    options = {"tools": [*HOSTED, *TOOLS], "tool_choice": allowed, "reasoning": {"effort": "none"}}
    assert respond(xml, **options)["output"][0]["name"] == "now"


def test_tools_that_come_with_the_input(xml, say):
    search = {"type": "tool_search", "execution": "client", "parameters": {"properties": {"query": {"type": "string"}}}}
    history = [{"type": "additional_tools", "role": "developer", "tools": [search]}, {"role": "user", "content": "Hi"}]
    say(xml, "</think><function=tool_search><parameter=query>time</parameter></function>")
    events = list(map(EVENT.validate_python, respond(xml, input=history, stream=True)))
    (call,) = events[-1].response.output
    assert (call.type, call.execution, call.arguments) == ("tool_search_call", "client", {"query": "time"})
    found = [{"type": "namespace", "name": "clocks", "tools": TOOLS[1:]}]
    history += [call.to_dict(), {"type": "tool_search_output", "call_id": call.call_id, "tools": found}]
    say(xml, "</think><function=clocks__now></function>")
    (call,) = respond(xml, input=history)["output"]
    assert (call["namespace"], call["name"]) == ("clocks", "now")


def test_other_items_that_codex_sends(xml):
    task = [{"type": "input_text", "text": "Task:"}, {"type": "encrypted_content", "encrypted_content": "Count."}]
    history = [
        {"type": "agent_message", "author": "/root", "recipient": "/root/a", "content": task},
        {"type": "function_call", "call_id": "c", "name": "view_image", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": [{"type": "input_image", "image_url": "data:,"}]},
        {"type": "configuration_update", "reasoning": {"effort": "none"}},
    ]
    prompt = xml.prompt_of("v1/responses", input=history, reasoning={"effort": "high", "context": "all_turns"})
    assert "user\nTask:\nCount." in prompt and "an image, which this model cannot read" in prompt
    assert prompt.endswith("<think></think>")


@pytest.mark.parametrize("length", [9000, 2_000_000])
def test_a_stream_that_overflows_the_context_fails_as_codex_expects(xml, length):
    events = respond(xml, input="a" * length, stream=True)
    assert [event["type"] for event in events] == [
        "response.created",
        "response.in_progress",
        "error",
        "response.failed",
    ]
    assert [EVENT.validate_python(event).sequence_number for event in events[:3]] == [0, 1, 2]
    assert events[-1]["response"]["error"]["code"] == events[2]["code"] == "context_length_exceeded"


def test_a_failure_ends_the_stream_in_its_own_form(xml):
    reply = xml.service.open(Call({"body": {"input": "Hi", "stream": True}}, "v1/responses", "application/json"))
    error, failed = map(EVENT.validate_python, named_events(reply.failure(RequestError("Lost.", status=500))))
    assert (error.message, failed.response.status, failed.response.error.message) == ("Lost.", "failed", "Lost.")


@pytest.mark.parametrize(
    ("body", "param", "message"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "stores no responses"),
        ({"input": [{"type": "item_reference", "id": "m"}]}, "input.0", "stores no responses"),
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "tool_choice", "hosted tool 'web_search'"),
        ({"tools": [{"type": "local_shell"}]}, "tools.0.type", "'local_shell', which is not supported"),
        (
            {"tools": [{"type": "namespace", "name": "a", "tools": TOOLS[1:]}, TOOLS[1] | {"name": "a__now"}]},
            "tools.1.name",
            "both be called 'a__now'",
        ),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice", "hosted tool"),
        ({"background": True}, "background", "not supported"),
        ({"include": ["message.output_text.logprobs"]}, "include", "Log-probabilities"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_image"}]}]},
            "input.0.content.0.image_url",
            "is required",
        ),
        ({"input": []}, "input", "^input: "),
        ({"max_output_tokens": -1}, "max_output_tokens", "^max_output_tokens must"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "x"}}}}, "text.format", "cannot be enforced"),
        ({"input": "a" * 9000, "truncation": "auto"}, "truncation", "maximum context length"),
    ],
)
def test_refusals(xml, body, param, message):
    with pytest.raises(RequestError, match=message) as raised:
        respond(xml, **body)
    assert (raised.value.status, raised.value.param) == (400, param)
