"""Message normalization: rewrites a conversation so that the chat template renders all of it.

Each step changes only what the template's capabilities say it cannot handle.
"""

import contextlib
import hashlib
import itertools
import json
import re
from collections.abc import Sequence
from typing import Any

from tsllm.text.parsers.call_ids import PastCalls
from tsllm.text.parsers.syntax import Calls
from tsllm.text.templates.capabilities import TemplateCapabilities, Tool, as_parts
from tsllm.text.templates.chat_template import Message
from tsllm.text.tokenizer.plain import unmarked

_TOOL_INSTRUCTIONS = "You can call these functions:\n{functions}\n\nTo call one, reply with\n{example}"


def normalize_messages(
    messages: Sequence[Message], tools: list[Tool], capabilities: TemplateCapabilities, syntax: Calls
) -> tuple[list[Message], list[Tool]]:
    """Return the messages and the tools to render. Calls that become text are written in `syntax`."""
    normalized = [_with_joined_parts(message, capabilities) for message in _with_roles(messages, capabilities)]
    if not capabilities.names:
        normalized = _with_names_in_text(normalized)
    normalized = _with_calls(normalized, capabilities, syntax)
    if tools and capabilities.tools != "variable":
        normalized, tools = _with_tools(normalized, tools, capabilities, syntax), []
    if not capabilities.system and normalized and normalized[0].get("role") == "system":
        first_two = [normalized[0] | {"role": "user"}, *normalized[1:2]]
        normalized[:2] = _merged(first_two, "user")
    if not capabilities.any_order:
        normalized = _alternating(normalized)
    return as_parts(normalized) if capabilities.parts else normalized, tools


def with_instruction(messages: Sequence[Message], text: str) -> list[Message]:
    """The conversation with this text at the end of its system message."""
    if messages and messages[0].get("role") in ("system", "developer"):
        return [messages[0] | {"content": _joined(text_of(messages[0]), text)}, *messages[1:]]
    return [{"role": "system", "content": text}, *messages]


def with_object_arguments(call: dict[str, Any]) -> dict[str, Any]:
    """Parse a call's arguments, which are JSON text in OpenAI's API, into the object that templates expect.

    Text that is not a JSON object, such as a truncated one, is kept as "unparsed_arguments".
    """
    function = call.get("function", call)
    arguments = function.get("arguments") or {}
    if not isinstance(arguments, dict):
        arguments = _json_object(str(arguments))
    return {
        "id": call.get("id", ""),
        "type": "function",
        "function": {"name": function["name"], "arguments": arguments},
    }


def text_of(message: Message) -> str:
    content = message.get("content") or ""
    return "\n".join(part.get("text", "") for part in content) if isinstance(content, list) else str(content)


def _json_object(text: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError, RecursionError):
        value = json.loads(text.strip() or "{}")
        json.dumps(value, ensure_ascii=False).encode()  # half of a surrogate pair would fail the prompt
        if isinstance(value, dict):
            return value
    return {"unparsed_arguments": text}


def _joined(*texts: str, separator: str = "\n\n") -> str:
    return separator.join(filter(None, texts))


def _with_roles(messages: Sequence[Message], capabilities: TemplateCapabilities) -> list[Message]:
    """Map the roles to those that the template knows.

    A late system message becomes a user message in the same place, so that the prompt before it stays in the prefix
    cache.
    """
    systems = ("system",) if capabilities.developer else ("system", "developer")
    normalized = [message | {"role": "system"} if message.get("role") in systems else message for message in messages]
    if capabilities.late_system:
        return normalized
    leading = list(itertools.takewhile(lambda message: message.get("role") == "system", normalized))
    rest = [message | {"role": "user"} if message.get("role") == "system" else message for message in normalized]
    return _merged(leading, "system") + rest[len(leading) :]


def _with_joined_parts(message: Message, capabilities: TemplateCapabilities) -> Message:
    """Join text parts for a template that expects a string, which would drop a list or print its repr."""
    content = message.get("content")
    if not isinstance(content, list) or message.get("role") not in capabilities.string_roles:
        return message
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
        return message
    return message | {"content": text_of(message)}


def _with_names_in_text(messages: list[Message]) -> list[Message]:
    """Put each participant's name before their text.

    A single assistant's name is left out: it adds nothing, and the model would start its replies with it.
    """
    assistants = {message.get("name") for message in messages if message.get("role") == "assistant"} - {None}
    roles = ("system", "developer", "user", *(["assistant"] if len(assistants) > 1 else []))
    return [
        message | {"content": f"{message['name']}: {text_of(message)}"}
        if message.get("name") and message.get("role") in roles
        else message
        for message in messages
    ]


def _with_calls(messages: list[Message], capabilities: TemplateCapabilities, syntax: Calls) -> list[Message]:
    normalized: list[Message] = []
    past = PastCalls(syntax)
    for message, results in _rounds(messages if capabilities.user_after_results else _merged(messages, "user")):
        calls = message.get("tool_calls")
        results = _in_order(results, calls or [])
        if capabilities.arguments:
            calls = calls and list(map(past.for_template, calls))
            results = list(map(past.result_for_template, results))
        if not capabilities.any_id:
            calls = calls and [call | {"id": _short_id(call.get("id"))} for call in calls]
            results = [result | {"tool_call_id": _short_id(result.get("tool_call_id"))} for result in results]
        if not capabilities.results:
            texts = [f"<tool_response>\n{text_of(result)}\n</tool_response>" for result in results]
            results = [{"role": "user", "content": "\n".join(texts)}] if texts else []
        follows_result = bool(normalized) and normalized[-1].get("role") == "tool"
        if message.get("role") == "user" and follows_result and not capabilities.user_after_results:
            normalized[-1] = normalized[-1] | {"content": _joined(text_of(normalized[-1]), text_of(message))}
            normalized += results
        elif not calls:
            normalized += [message, *results] if message else results
        elif capabilities.arguments:
            normalized += _native_round(message, calls, results, capabilities)
        else:
            written = past.as_text(calls)
            rest = {key: value for key, value in message.items() if key != "tool_calls"}
            normalized += [rest | {"content": _joined(text_of(message), written, separator="\n")}, *results]
    return normalized


def _rounds(messages: list[Message]) -> list[tuple[Message, list[Message]]]:
    """Each message with the tool results that follow it. Results at the very start follow an empty one."""
    rounds: list[tuple[Message, list[Message]]] = [({}, [])]
    for message in messages:
        if message.get("role") == "tool":
            rounds[-1][1].append(message)
        else:
            rounds.append((message, []))
    return rounds


def _in_order(results: list[Message], calls: list[dict[str, Any]]) -> list[Message]:
    """Sort results into the order of their calls, and name them.

    Most templates print no ids, so only order pairs them.
    """
    places = {call.get("id"): index for index, call in enumerate(calls) if call.get("id")}
    if len(places) < len(calls) or not all(result.get("tool_call_id") in places for result in results):
        return results
    placed = sorted(((places[result["tool_call_id"]], result) for result in results), key=lambda pair: pair[0])
    return [{"name": calls[place]["function"]["name"]} | result for place, result in placed]


def _native_round(
    message: Message, calls: list[dict[str, Any]], results: list[Message], capabilities: TemplateCapabilities
) -> list[Message]:
    if capabilities.arguments == "json":
        calls = [call | {"function": _with_json_arguments(call["function"])} for call in calls]
    normalized = []
    if text_of(message) and not capabilities.text_with_calls:
        normalized.append({"role": "assistant", "content": message["content"]})
        message = message | {"content": ""}
    if capabilities.parallel:
        return [*normalized, message | {"tool_calls": calls}, *results]
    for index, call in enumerate(calls):
        normalized += [message | {"tool_calls": [call]}, *results[index : index + 1]]
        message = {"role": "assistant", "content": ""}
    return normalized + results[len(calls) :]


def _with_json_arguments(function: dict[str, Any]) -> dict[str, Any]:
    return function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}


def _short_id(call_id: Any) -> str:
    text = unmarked(str(call_id))
    return text if re.fullmatch("[A-Za-z0-9]{9}", text) else hashlib.sha256(text.encode()).hexdigest()[:9]


def _with_tools(
    messages: list[Message], tools: list[Tool], capabilities: TemplateCapabilities, syntax: Calls
) -> list[Message]:
    functions = [json.dumps(tool.get("function", tool), ensure_ascii=False) for tool in tools]
    if capabilities.tools == "system":
        first, *rest = with_instruction(messages, "")
        return [first | {"tools": f"[{', '.join(functions)}]"}, *rest]
    example = syntax.write([("the_function", {"its_argument": "a value"})])
    return with_instruction(messages, _TOOL_INSTRUCTIONS.format(functions="\n".join(functions), example=example))


def _merged(messages: list[Message], *roles: str) -> list[Message]:
    """Merge consecutive messages that have the same one of these roles. A message with tool calls is never merged."""

    def role_if_plain(message: Message) -> str | None:
        return message["role"] if message.get("role") in roles and not message.get("tool_calls") else None

    merged: list[Message] = []
    for role, group in itertools.groupby(messages, role_if_plain):
        run = list(group)
        merged += [run[0] | run[-1] | {"content": _joined(*map(text_of, run))}] if role and len(run) > 1 else run
    return merged


def _alternating(messages: list[Message]) -> list[Message]:
    merged = _merged(messages, "user", "assistant")
    first = next((index for index, message in enumerate(merged) if message.get("role") != "system"), None)
    if first is not None and merged[first].get("role") == "assistant":
        merged.insert(first, {"role": "user", "content": ""})
    return merged
