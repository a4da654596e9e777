"""OpenAI's messages and tools to a prompt."""

import json
import re
from typing import Any

from tsllm.errors import RequestError, shown
from tsllm.protocols.schemas import ChatMessage, Conversation, PastToolCall
from tsllm.protocols.served import Served
from tsllm.text.chat_template import Message

# The renderer's own arguments, which a request must not replace.
_RESERVED = frozenset(
    {"messages", "conversations", "tools", "documents", "chat_template", "return_assistant_tokens_mask"}
    | {"add_generation_prompt", "continue_final_message"}
)
_TOOL_INSTRUCTIONS = (
    "You can call these functions:\n{functions}\n\nTo call one, reply with\n"
    '<tool_call>\n{{"name": "the function", "arguments": {{"its argument": "a value"}}}}\n</tool_call>'
)


def render(served: Served, request: Conversation) -> str:
    if reserved := _RESERVED & request.chat_template_kwargs.keys():
        raise RequestError(f"chat_template_kwargs cannot set {min(reserved)}.", "chat_template_kwargs")
    if request.continue_final_message and request.add_generation_prompt:
        raise RequestError("continue_final_message and add_generation_prompt exclude each other.")
    source = served.chat_template.source(tools=bool(request.tools)) or ""
    messages = [_message(message, f"messages.{i}", source) for i, message in enumerate(request.messages)]
    messages = served.hooks.messages(messages)
    tools = [tool.model_dump(exclude_none=True) for tool in request.tools]
    if not re.search(r"\btool(s|_calls)\b", source):
        messages, tools = _tools_as_text(messages, tools), []
    return served.chat_template.render(
        messages,
        tools=tools or None,
        add_generation_prompt=request.add_generation_prompt is not False and not request.continue_final_message,
        continue_final_message=request.continue_final_message,
        variables=request.chat_template_kwargs,
    )


def _message(message: ChatMessage, param: str, template: str) -> Message:
    role = "system" if message.role == "developer" and "developer" not in template else message.role
    if message.content is None and role != "assistant":
        raise RequestError(f"{param}.content is required.", f"{param}.content")
    content = message.content or ""
    if not isinstance(content, str):
        texts = [{"text": part.text, "refusal": part.refusal}.get(part.type) for part in content]
        if None in texts:
            kind = shown(content[texts.index(None)].type)
            raise RequestError(
                f"{param}.content has a part of type {kind} with no text; only text is supported.", param
            )
        content = "\n".join(text for text in texts if text is not None)
    optional = {
        "name": message.name,
        "tool_call_id": message.tool_call_id,
        "reasoning_content": message.reasoning_content or message.reasoning,
        "tool_calls": [_past_call(call) for call in message.tool_calls],
    }
    return {"role": role, "content": content, **{key: value for key, value in optional.items() if value}}


def _past_call(call: PastToolCall) -> dict[str, Any]:
    """Templates expect the arguments as an object, where OpenAI sends JSON text."""
    arguments = call.function.arguments
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments or "{}")
        except (ValueError, RecursionError):
            raise RequestError(f"A tool call's arguments are not JSON: {shown(arguments)}.", "messages") from None
    return {"id": call.id, "type": "function", "function": {"name": call.function.name, "arguments": arguments}}


def _tools_as_text(messages: list[Message], tools: list[dict[str, Any]]) -> list[Message]:
    """For a template that would drop tools and calls: write them into the text, as Hermes models do."""
    plain = []
    for message in messages:
        role, content = message.get("role"), message.get("content", "")
        if role == "tool":
            message = {"role": "user", "content": f"<tool_response>\n{content}\n</tool_response>"}
        elif message.get("tool_calls"):
            calls = (json.dumps(call["function"], ensure_ascii=False) for call in message["tool_calls"])
            parts = [content, *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]
            message = {"role": role, "content": "\n".join(filter(None, parts))}
        plain.append(message)
    if tools and plain:
        functions = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        instructions = _TOOL_INSTRUCTIONS.format(functions=functions)
        if plain[0].get("role") == "system":
            instructions = f"{plain.pop(0)['content']}\n\n{instructions}"
        plain.insert(0, {"role": "system", "content": instructions})
    return plain
