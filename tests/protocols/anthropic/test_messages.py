"""The Messages API, against the anthropic package's own types."""

import json
import re

import pydantic
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent

from support.dialects import ARGUMENTS, SCHEMA, WRITTEN
from tsllm.errors import RequestError
from tsllm.protocols.http.body import Call
from tsllm.protocols.predict.envelopes import error_body

TOOLS = [
    {"name": "look_up", "input_schema": SCHEMA},
    {"name": "now", "input_schema": {"type": "object", "properties": {}}},
]
SEARCH = {"type": "web_search_20250305", "name": "web_search"}
QUESTION = {"role": "user", "content": "Hi"}
PLAIN = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant: "
THINKING = {"type": "enabled", "budget_tokens": 1024}
EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)
TURN = f"Why not</think>Sure.\n{WRITTEN['qwen3_xml']}"


def create(api, **body):
    reply = api.post("v1/messages", **{"messages": [QUESTION], "max_tokens": 2000} | body)
    return list(map(EVENT.validate_python, reply)) if body.get("stream") else Message.model_validate(reply)


def test_a_message_is_its_stream_joined(xml, say):
    say(xml, TURN)
    message, events = (
        create(xml, tools=TOOLS, thinking=THINKING),
        create(xml, tools=TOOLS, thinking=THINKING, stream=True),
    )
    thought, text, first, second = message.content
    assert (thought.thinking, text.text, first.input, second.name) == ("Why not", "Sure.", ARGUMENTS, "now")
    assert (message.stop_reason, message.usage.output_tokens_details.thinking_tokens) == ("tool_use", 8)

    assert [event.type for event in (events[0], *events[-2:])] == ["message_start", "message_delta", "message_stop"]
    assert [event.index for event in events if event.type == "content_block_stop"] == [0, 1, 2, 3]
    deltas = [(event.index, event.delta.to_dict()) for event in events if event.type == "content_block_delta"]

    def joined(index, key):
        return "".join(delta.get(key, "") for at, delta in deltas if at == index)

    assert (joined(0, "thinking"), joined(0, "signature"), joined(1, "text")) == ("Why not", thought.signature, "Sure.")
    assert json.loads(joined(2, "partial_json")) == ARGUMENTS
    usage = events[0].message.usage
    count = xml.post("v1/messages/count_tokens", messages=[QUESTION], tools=TOOLS, thinking=THINKING)["input_tokens"]
    assert usage.cache_read_input_tokens > 0
    assert usage.input_tokens + usage.cache_read_input_tokens == message.usage.input_tokens == count


@pytest.mark.parametrize("display", ["omitted", "updates", "titles", "highlights"])
def test_thinking_that_is_not_shown_comes_back_in_its_signature(xml, say, display):
    say(xml, TURN)
    message = create(xml, tools=TOOLS, thinking={"type": "adaptive", "display": display, "block_binding": {}})
    assert message.content[0].thinking == ""
    results = [{"type": "tool_result", "tool_use_id": block.id, "content": block.name} for block in message.content[2:]]
    results[1] |= {"is_error": True, "content": [{"type": "text", "text": "late"}]}
    answer = {"role": "user", "content": [*results[::-1], {"type": "text", "text": "Go on"}]}
    history = [QUESTION, {"role": "assistant", "content": message.to_dict()["content"]}, answer]
    prompt = xml.prompt_of("v1/messages", messages=history, max_tokens=1)
    assert "<think>Why not</think>Sure.<tool_call>\n<function=look_up>" in prompt
    assert "tool\nlook_up<|im_end|>\n<|im_start|>tool\nError: late<|im_end|>\n<|im_start|>user\nGo on" in prompt


def test_thinking_is_off_unless_asked_for_and_keeps_to_its_budget(xml):
    form = {"format": {"type": "json_schema", "schema": {"enum": [1, 2]}}}
    (block,) = create(xml, output_config=form).content
    assert block.text in ("1", "2")
    message = create(xml, output_config=form, thinking={"type": "enabled", "budget_tokens": 9}, seed=1)
    assert message.content[-1].text in ("1", "2") and message.usage.output_tokens_details.thinking_tokens == 10
    assert create(xml, tools=TOOLS, tool_choice={"type": "tool", "name": "now"}).content[0].input == {}


def test_each_reason_to_stop(xml, say):
    say(xml, "One. Two.")
    stopped = create(xml, stop_sequences=["Tw", "e. T"])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == ("On", "stop_sequence", "e. T")
    assert [create(xml, max_tokens=limit).stop_reason for limit in (0, 2, 32000)] == [
        "max_tokens",
        "max_tokens",
        "end_turn",
    ]
    assert (
        create(xml, messages=[{"role": "user", "content": "a" * 8165}]).stop_reason == "model_context_window_exceeded"
    )


def test_a_call_that_is_cut_or_broken_is_still_an_object(xml, say):
    say(xml, WRITTEN["qwen3_xml"])
    cut = create(xml, tools=TOOLS, max_tokens=75)
    assert (cut.stop_reason, cut.content[0].input) == ("max_tokens", {"code": "0042"})
    say(xml, '<tool_call>{"name": "now", "arguments": {"a": 1, ?}}</tool_call>')
    assert list(create(xml, tools=TOOLS).content[0].input) == ["unparsed_arguments"]


def test_a_last_assistant_message_is_continued(xml):
    messages = [QUESTION, {"role": "assistant", "content": "The town is"}]
    assert xml.prompt_of("v1/messages", messages=messages, max_tokens=1).endswith("assistant\nThe town is")


def test_the_shape_of_what_claude_code_sends(xml):
    cached = {"cache_control": {"type": "ephemeral"}}
    body = {
        "system": [
            {"type": "text", "text": "x-anthropic-billing-header: a"},
            {"type": "text", "text": "Rules", **cached},
        ],
        "messages": [QUESTION, {"role": "system", "content": [{"type": "text", "text": "Environment", **cached}]}],
        "tools": [TOOLS[0] | cached, TOOLS[1] | {"name": "deferred", "defer_loading": True}],
        "metadata": {"user_id": "u"},
        "max_tokens": 32000,
        "thinking": {"type": "adaptive", "display": "omitted"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "output_config": {"effort": "high", "task_budget": {"type": "tokens", "total": 50000}},
    }
    prompt = xml.prompt_of("v1/messages", **body)
    assert "within 50000 tokens" in prompt
    assert [text in prompt for text in ("Rules", "Environment", "look_up", "billing", "deferred")] == [1, 1, 1, 0, 0]
    found = {
        "type": "tool_result",
        "tool_use_id": "t",
        "content": [{"type": "tool_reference", "tool_name": "deferred"}],
    }
    body["messages"].append({"role": "user", "content": [found]})
    assert '"name": "deferred"' in xml.prompt_of("v1/messages", **body)


def prompt_of(api, **body):
    return api.prompt_of("v1/messages", **{"messages": [QUESTION], "max_tokens": 1} | body)


def test_hosted_tools_are_left_out(xml):
    assert prompt_of(xml, tools=[SEARCH]) == prompt_of(xml)
    assert prompt_of(xml, tools=[SEARCH, *TOOLS], tool_choice={"type": "any"}) == prompt_of(xml, tools=TOOLS)
    finder = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}
    assert prompt_of(xml, tools=[finder, TOOLS[0], TOOLS[1] | {"defer_loading": True}]) == prompt_of(xml, tools=TOOLS)


def test_more_than_128_tools(model_with):
    api = model_with("{% for tool in tools or () %}{{ tool.function.name }} {% endfor %}" + PLAIN, "<tool_call>")
    assert "t0 t1 " in (prompt := prompt_of(api, tools=[TOOLS[1] | {"name": f"t{n}"} for n in range(1000)]))
    assert "t999 " in prompt


def test_system_messages_inside_a_conversation(xml):
    added = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": TOOLS[1]}}
    messages = [
        QUESTION,
        {"role": "system", "content": [added]},
        {"role": "system", "content": "Old hint", "clear_at": "next_user_message"},
        {"role": "assistant", "content": "Hello"},
        QUESTION,
        {"role": "system", "content": "New hint", "clear_at": "next_user_message"},
        {"role": "system", "output_config": {"effort": "low"}},
    ]
    prompt = prompt_of(xml, messages=messages, thinking={"type": "between_tools"}, fallbacks="default")
    assert [text in prompt for text in ('"name": "now"', "New hint", "Old hint")] == [True, True, False]
    assert prompt.endswith("New hint<|im_end|>\n<|im_start|>assistant\n<think></think>")


def test_what_a_tool_may_return(xml):
    text = [{"type": "text", "text": "Body"}]
    blocks = [
        {"type": "search_result", "title": "Title", "source": "Place", "content": text},
        {"type": "document", "source": {"type": "content", "content": text}},
        {"type": "image", "source": {"type": "base64", "data": ""}},
        {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": ""}},
    ]
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "t", "content": blocks}]}
    prompt = prompt_of(xml, messages=[QUESTION, result])
    assert re.search(r"Title\nPlace\nBody\nBody\n.*an image, which this model cannot.*\n.*a PDF, which", prompt)


@pytest.mark.parametrize("length", [9000, 2_000_000])
def test_an_overflow_is_put_in_the_words_at_which_claude_code_compacts(xml, length):
    with pytest.raises(RequestError) as raised:
        create(xml, messages=[{"role": "user", "content": "a" * length}], stream=True)
    sent = json.loads(error_body(xml.service.served, Call({}, "v1/messages"), raised.value))
    found = re.fullmatch(r"prompt is too long: (\d+) tokens > 8192 maximum", sent["error"]["message"])
    assert 9000 < int(found[1]) < length + 100


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"max_tokens": None}, "max_tokens is required"),
        ({"tools": [SEARCH], "tool_choice": {"type": "any"}}, "'web_search_20250305'"),
        ({"tools": [SEARCH, *TOOLS], "tool_choice": {"type": "tool", "name": "web_search"}}, "'web_search_20250305'"),
        (
            {"tools": [SEARCH], "messages": [{"role": "user", "content": "Perform a web search for the query: Bern"}]},
            "'web_search_20250305'",
        ),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "'bash_20250124'"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image", "source": {}}]}]},
            "neither base64 data nor a URL",
        ),
        ({"mcp_servers": [{"type": "url"}]}, "'mcp_servers' is not supported"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "'compact_20260112'"),
        ({"stop_sequences": ["a"] * 33}, "^stop_sequences takes up to 32"),
        ({"messages": [{"role": "user", "content": "a" * 9000}]}, "maximum context length"),
    ],
)
def test_refusals_in_anthropics_form(xml, body, message):
    with pytest.raises(RequestError, match=message) as raised:
        create(xml, **body)
    sent = ErrorResponse.model_validate_json(error_body(xml.service.served, Call({}, "v1/messages"), raised.value))
    assert sent.error.type == "invalid_request_error"
    assert sent.error.message.startswith("prompt is too long") == ("context length" in message)
