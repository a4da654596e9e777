"""Reads a Responses request into the fields of a chat request."""

from collections.abc import Iterator
from typing import NamedTuple

from tsllm.errors import RequestError, shown
from tsllm.protocols.conversation import plain_parts
from tsllm.protocols.fields import Json, parse, required, unsupported
from tsllm.protocols.responses.schemas import Item, ResponsesRequest, Tool, ToolChoice
from tsllm.protocols.schemas import ContentPart

SPELLINGS = {"messages": "input", "max_tokens": "max_output_tokens", "response_format": "text.format"}

_STATELESS = "This server stores no responses. Send the whole conversation in input."
_CUSTOM_PARAMETERS = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_SHARED = {"stop", "parallel_tool_calls", "chat_template_kwargs", "thinking_token_budget"}


class ToolName(NamedTuple):
    """How the client knows a function that the model sees under one flat name."""

    name: str
    namespace: str | None = None
    is_custom: bool = False  # it takes one free text, which the model writes as the argument "input"


def read_request(body: Json) -> tuple[ResponsesRequest, Json, dict[str, ToolName]]:
    for name in ("previous_response_id", "conversation", "prompt"):
        if body.get(name) is not None:
            raise unsupported(name, _STATELESS)
    request = parse(ResponsesRequest, body)
    if "message.output_text.logprobs" in request.include:
        raise unsupported("include", "Log-probabilities are given by v1/chat/completions.")
    tools = [found for index, tool in enumerate(request.tools) for found in _functions(tool, f"tools.{index}")]
    chat = request.sampling_fields() | request.model_dump(include=_SHARED)
    chat |= {
        "messages": _messages(request),
        "max_tokens": request.max_output_tokens,
        "tools": [{"type": "function", "function": function} for function, _ in tools],
        "tool_choice": _tool_choice(request.tool_choice),
        "reasoning_effort": request.reasoning and request.reasoning.effort,
    }
    if request.text:
        form = request.text.format
        schema = {"json_schema": form} if form.get("type") == "json_schema" else {}
        chat |= {"response_format": {"type": form.get("type"), **schema}, "verbosity": request.text.verbosity}
    return request, chat, {function["name"]: name for function, name in tools}


def _flat_name(name: str, namespace: str | None) -> str:
    return f"{namespace}__{name}" if namespace else name


def _functions(tool: Tool, param: str, group: Tool | None = None) -> Iterator[tuple[Json, ToolName]]:
    if tool.type == "web_search" and not tool.external_web_access:
        return  # Codex's default, a search of the server's own cache of the web, in which there is nothing to find
    if tool.type not in ("function", "custom") and (tool.type != "namespace" or group):
        message = f"{param} is the hosted tool {shown(tool.type)}. This server runs no tools; send function tools."
        raise RequestError(message, f"{param}.type", code="unsupported_parameter")
    name = required(tool.name, f"{param}.name")
    if tool.type == "namespace":
        for index, inner in enumerate(tool.tools):
            yield from _functions(inner, f"{param}.tools.{index}", tool)
        return
    own = ToolName(name, group.name if group else None, tool.type == "custom")
    grammar = (tool.format or {}).get("definition")
    notes = [group and group.description, tool.description, grammar and f"The input follows this grammar:\n{grammar}"]
    function = {
        "name": _flat_name(name, own.namespace),
        "description": "\n".join(map(str, filter(None, notes))) or None,
        "parameters": _CUSTOM_PARAMETERS if own.is_custom else tool.parameters,
        "strict": tool.strict or None,
    }
    yield function, own


def _tool_choice(choice: str | ToolChoice) -> str | Json:
    if isinstance(choice, str):
        return choice
    if choice.type == "allowed_tools":
        return {"type": choice.type, choice.type: {"mode": choice.mode, "tools": list(map(_named, choice.tools))}}
    return _named(choice)


def _named(choice: ToolChoice) -> Json:
    if choice.type not in ("function", "custom"):
        raise RequestError(f"tool_choice asks for the hosted tool {shown(choice.type)}; there are none.", "tool_choice")
    name = _flat_name(required(choice.name, "tool_choice.name"), choice.namespace)
    return {"type": "function", "function": {"name": name}}


def _messages(request: ResponsesRequest) -> list[Json]:
    messages: list[Json] = [{"role": "system", "content": request.instructions}] if request.instructions else []
    if isinstance(request.input, str):
        return [*messages, {"role": "user", "content": request.input}]
    for index, item in enumerate(request.input):
        _add_item(messages, item, f"input.{index}")
    return [message | {"reasoning_content": "\n".join(message.get("thoughts", ()))} for message in messages]


def _add_item(messages: list[Json], item: Item, param: str) -> None:
    """An assistant's thinking, text and calls are items of their own, and together they make one message."""

    def assistant() -> Json:
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant"})
        return messages[-1]

    if item.type == "message":
        role, parts = required(item.role, f"{param}.role"), _parts(item.content, f"{param}.content")
        if role != "assistant":
            messages.append({"role": role, "content": parts})
        else:  # also after the calls, since nothing may come between those and their results
            assistant().setdefault("content", []).extend(parts)
    elif item.type == "reasoning":
        parts = _parts(item.content or item.summary, f"{param}.content")
        if thought := "\n".join(part.get("text", "") for part in parts):
            assistant().setdefault("thoughts", []).append(thought)
    elif item.type in ("function_call", "custom_tool_call"):
        name = _flat_name(required(item.name, f"{param}.name"), item.namespace)
        arguments = item.arguments if item.type == "function_call" else {"input": item.input or ""}
        call = {"id": item.call_id, "function": {"name": name, "arguments": arguments}}
        assistant().setdefault("tool_calls", []).append(call)
    elif item.type in ("function_call_output", "custom_tool_call_output"):
        messages.append(
            {"role": "tool", "tool_call_id": item.call_id, "content": _parts(item.output, f"{param}.output")}
        )
    else:
        reason = _STATELESS if item.type == "item_reference" else "This server runs no hosted tools."
        raise RequestError(f"{param} has the type {shown(item.type)}, which is not supported. {reason}", param)


def _parts(content: str | list[ContentPart] | None, param: str) -> list[Json]:
    return (
        [{"type": "text", "text": content}]
        if isinstance(content, str)
        else plain_parts(required(content, param), param)
    )
