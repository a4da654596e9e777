"""Reads a Messages request into the fields of a chat request."""

import json

from tsllm.errors import RequestError, shown
from tsllm.protocols.conversation import image_part, unsupported_part
from tsllm.protocols.fields import Json, required, unsupported
from tsllm.protocols.messages.schemas import ContentBlock, InputMessage, MessagesRequest, Tool, ToolChoice
from tsllm.protocols.messages.signature import hidden_in
from tsllm.text.chat_format import ChatFormat
from tsllm.text.effort import Effort

SPELLINGS = {"stop": "stop_sequences", "response_format": "output_config.format"}

# Claude Code's first system block is for Anthropic's accounts. It can differ by request, which spoils the cache.
_BILLING_HEADER = "x-anthropic-billing-header:"


def read_request(request: MessagesRequest, chat_format: ChatFormat) -> Json:
    for edit in request.context_management.edits if request.context_management else ():
        if not edit.type.startswith("clear_thinking"):  # the chat template decides which thinking is kept
            raise unsupported("context_management", f"This server does not make the edit {shown(edit.type)}.")
    reader = _ConversationReader({tool.name for tool in request.tools if not tool.defer_loading})
    messages = reader.messages(request)
    form = (request.output_config and request.output_config.format) or request.output_format
    tools = [_tool(tool, f"tools.{index}") for index, tool in enumerate(request.tools)]
    return request.sampling_fields() | {
        "messages": messages,
        "continue_final_message": request.messages[-1].role == "assistant" and "tool_calls" not in messages[-1],
        "tools": [tool for tool in tools if tool["function"]["name"] in reader.loaded_tools],
        "stop": request.stop_sequences,
        "response_format": form and {"type": "json_schema", "json_schema": {"schema": form.definition}},
        "reasoning_effort": _effort(request, chat_format),
        "thinking_token_budget": request.thinking and request.thinking.budget_tokens,
        "chat_template_kwargs": request.chat_template_kwargs,
        **(_tool_choice(request.tool_choice) if request.tool_choice else {}),
    }


def _effort(request: MessagesRequest, chat_format: ChatFormat) -> Effort | None:
    """Thinking is off unless it is asked for, as clients expect. A model that has no switch is left to think."""
    effort = request.output_config.effort if request.output_config else None
    if request.thinking is None:
        return "none" if chat_format.switches.can_turn_off else effort
    return "none" if request.thinking.type == "disabled" else effort or "high"


def _tool(tool: Tool, param: str) -> Json:
    if tool.type != "custom":
        message = f"{param} is Anthropic's own tool {shown(tool.type)}. Only tools with an input_schema are supported."
        raise RequestError(message, f"{param}.type")
    examples = [f"Example input: {json.dumps(example, ensure_ascii=False)}" for example in tool.input_examples]
    function = {
        "name": required(tool.name, f"{param}.name"),
        "description": "\n".join(filter(None, [tool.description, *examples])) or None,
        "parameters": required(tool.input_schema, f"{param}.input_schema"),
        "strict": tool.strict or None,
    }
    return {"type": "function", "function": function}


def _tool_choice(choice: ToolChoice) -> Json:
    named = choice.type == "tool" and {
        "type": "function",
        "function": {"name": required(choice.name, "tool_choice.name")},
    }
    mode = "required" if choice.type == "any" else choice.type
    return {"tool_choice": named or mode, "parallel_tool_calls": not choice.disable_parallel_tool_use}


class _ConversationReader:
    """`loaded_tools` follows the conversation: a deferred tool is offered once a block has referred to it."""

    def __init__(self, loaded_tools: set[str | None]) -> None:
        self.loaded_tools = loaded_tools

    def messages(self, request: MessagesRequest) -> list[Json]:
        system = request.system
        if not isinstance(system, str):
            system = [block for block in system if not (block.text or "").startswith(_BILLING_HEADER)]
        parts = self._parts(system, "system")
        messages: list[Json] = [{"role": "system", "content": parts}] if any(p.get("text", True) for p in parts) else []
        for index, message in enumerate(request.messages):
            messages += self._turn(message, f"messages.{index}.content")
        return messages

    def _turn(self, message: InputMessage, param: str) -> list[Json]:
        if isinstance(message.content, str):
            return [{"role": message.role, "content": message.content}]
        thoughts, calls, results, others = [], [], [], []
        for index, block in enumerate(message.content):
            if block.type in ("thinking", "redacted_thinking") and message.role == "assistant":
                thoughts.append(block.thinking or hidden_in(block.signature))
            elif block.type == "tool_use" and message.role == "assistant":
                name = required(block.name, f"{param}.{index}.name")
                calls.append({"id": block.id, "function": {"name": name, "arguments": block.input}})
            elif block.type == "tool_result" and message.role == "user":
                parts = self._parts(block.content, f"{param}.{index}.content")
                if block.is_error:
                    first = parts.pop(0)["text"] if parts and "text" in parts[0] else ""
                    parts.insert(0, {"type": "text", "text": f"Error: {first}"})
                results.append({"role": "tool", "tool_call_id": block.tool_use_id, "content": parts})
            else:
                others.append(block)
        if results and not others:
            return results
        turn: Json = {"role": message.role, "content": self._parts(others, param)}
        turn |= {"reasoning_content": "\n".join(thoughts)} | ({"tool_calls": calls} if calls else {})
        return [*results, turn]

    def _parts(self, content: str | list[ContentBlock], param: str) -> list[Json]:
        if isinstance(content, str):
            return [{"type": "text", "text": content}]
        return [
            _image(block, param) if block.type == "image" else {"type": "text", "text": self._block_text(block, param)}
            for block in content
        ]

    def _block_text(self, block: ContentBlock, param: str) -> str:
        if block.type == "text" and block.text is not None:
            return block.text
        if block.type == "document" and isinstance(block.source, dict) and block.source.get("type") == "text":
            return "\n".join(filter(None, [block.title, block.context, str(block.source.get("data", ""))]))
        name = block.tool_name or block.tool.get("name")
        if block.type in ("tool_reference", "tool_addition") and isinstance(name, str):
            self.loaded_tools.add(name)
            return f"The tool {name} is now available."
        if block.type == "tool_removal" and isinstance(name, str):
            self.loaded_tools.discard(name)
            return f"The tool {name} is no longer available."
        raise unsupported_part(block.type, param)


def _image(block: ContentBlock, param: str) -> Json:
    source = block.source if isinstance(block.source, dict) else {}
    if source.get("type") == "base64" and isinstance(source.get("data"), str):
        return image_part(f"data:;base64,{source['data']}")
    if source.get("type") == "url" and isinstance(source.get("url"), str):
        return image_part(source["url"])
    raise RequestError(f"{param} has an image whose source is neither base64 data nor a URL.", param)
