"""Reads a Messages request into the fields of a chat request."""

import json
from collections.abc import Sequence

from tsllm.errors import RequestError, shown
from tsllm.protocols.anthropic.schemas import (
    ContentBlock,
    InputMessage,
    MessagesRequest,
    MessagesTool,
    MessagesToolChoice,
)
from tsllm.protocols.anthropic.signature import hidden_in
from tsllm.protocols.chat.agent_tools import forced_hosted_tool, unknown_tool_type, unreadable_result
from tsllm.protocols.chat.conversation import image_part, unsupported_part
from tsllm.protocols.http.fields import Json, parse, required, unsupported
from tsllm.text.templates.chat_format import ChatFormat
from tsllm.text.templates.effort import Effort
from tsllm.text.templates.normalization import text_of

SPELLINGS = {"stop": "stop_sequences", "response_format": "output_config.format"}

# Claude Code's first system block is for Anthropic's billing. It can change with each request, which would defeat the
# prefix cache.
_BILLING_HEADER = "x-anthropic-billing-header:"
# Claude Code's WebSearch tool sends a request that starts with these words, and takes any reply for search results.
_SEARCH_ORDER = "Perform a web search for the query:"
# Prefixes of the tool types that Anthropic's servers run. The client runs the other types, such as bash.
_HOSTED_SEARCH = "tool_search_tool"
_HOSTED = ("web_search", "web_fetch", "code_execution", "advisor", "mcp_toolset", _HOSTED_SEARCH)


def read_request(request: MessagesRequest, chat_format: ChatFormat) -> Json:
    for edit in request.context_management.edits if request.context_management else ():
        if not edit.type.startswith("clear_thinking"):  # the chat template decides which thinking is kept
            raise unsupported("context_management", f"This server does not make the edit {shown(edit.type)}.")
    reader = _ConversationReader(request.tools, takes_images=chat_format.image_markup is not None)
    messages = reader.messages(request)
    form = (request.output_config and request.output_config.format) or request.output_format
    tools = [tool for name, tool in reader.tools.items() if name in reader.loaded_tools]
    _refuse_forced_hosted(request, messages, has_others=bool(tools))
    return request.sampling_fields() | {
        "messages": messages,
        "continue_final_message": request.messages[-1].role == "assistant" and "tool_calls" not in messages[-1],
        "tools": tools,
        "stop": request.stop_sequences,
        "response_format": form and {"type": "json_schema", "json_schema": {"schema": form.definition, "strict": True}},
        "reasoning_effort": _effort(request, chat_format),
        "thinking_token_budget": request.thinking and request.thinking.budget_tokens,
        "chat_template_kwargs": request.chat_template_kwargs,
        **(_tool_choice(request.tool_choice) if request.tool_choice else {}),
    }


def _effort(request: MessagesRequest, chat_format: ChatFormat) -> Effort | None:
    """Thinking is off unless it is asked for, as clients expect. A model that has no switch is left to think."""
    configs = [request.output_config, *(message.output_config for message in request.messages)]
    effort = next((config.effort for config in reversed(configs) if config and config.effort), None)
    if request.thinking is None:
        return "none" if chat_format.switches.can_turn_off else effort
    return "none" if request.thinking.type in ("disabled", "between_tools") else effort or "high"


def _tool(tool: MessagesTool, param: str) -> Json:
    if tool.type != "custom":
        raise unknown_tool_type(tool.type, param)
    examples = [f"Example input: {json.dumps(example, ensure_ascii=False)}" for example in tool.input_examples]
    function = {
        "name": required(tool.name, f"{param}.name"),
        "description": "\n".join(filter(None, [tool.description, *examples])) or None,
        "parameters": required(tool.input_schema, f"{param}.input_schema"),
        "strict": tool.strict or None,
    }
    return {"type": "function", "function": function}


def _refuse_forced_hosted(request: MessagesRequest, messages: list[Json], *, has_others: bool) -> None:
    choice = request.tool_choice or MessagesToolChoice(type="auto")
    needs_one = not has_others and (choice.type == "any" or any(text_of(m).startswith(_SEARCH_ORDER) for m in messages))
    for tool in request.tools:
        is_forced = tool.name == choice.name if choice.type == "tool" else needs_one
        if is_forced and tool.type.startswith(_HOSTED):
            raise forced_hosted_tool(tool.type)


def _tool_choice(choice: MessagesToolChoice) -> Json:
    named = choice.type == "tool" and {
        "type": "function",
        "function": {"name": required(choice.name, "tool_choice.name")},
    }
    mode = "required" if choice.type == "any" else choice.type
    return {"tool_choice": named or mode, "parallel_tool_calls": not choice.disable_parallel_tool_use}


class _ConversationReader:
    """Converts the messages, and tracks in `loaded_tools` which tools the model is offered.

    A deferred tool is offered once a block has referred to it. Hosted tools are left out. If the request has a hosted
    tool search, which would find the deferred tools, they are all offered.
    """

    def __init__(self, tools: Sequence[MessagesTool], *, takes_images: bool) -> None:
        self.tools: dict[str | None, Json] = {}
        self._takes_images = takes_images
        for index, tool in enumerate(tools):
            self._define(tool, f"tools.{index}")
        has_search = any(tool.type.startswith(_HOSTED_SEARCH) for tool in tools)
        self.loaded_tools = {tool.name for tool in tools if has_search or not tool.defer_loading}

    def _define(self, tool: MessagesTool, param: str) -> None:
        if not tool.type.startswith(_HOSTED):
            self.tools[tool.name] = _tool(tool, param)

    def messages(self, request: MessagesRequest) -> list[Json]:
        system = request.system
        if not isinstance(system, str):
            system = [block for block in system if not (block.text or "").startswith(_BILLING_HEADER)]
        parts = self._parts(system, "system")
        if budget := request.output_config and request.output_config.task_budget:
            parts.append({"type": "text", "text": f"Aim to finish the whole task within {budget.total} tokens."})
        messages: list[Json] = [{"role": "system", "content": parts}] if any(p.get("text", True) for p in parts) else []
        last_user = max((index for index, each in enumerate(request.messages) if each.role == "user"), default=0)
        for index, message in enumerate(request.messages):
            if message.role == "system" and not message.content:
                continue  # it only sets the effort
            turn = self._turn(message, f"messages.{index}.content")
            messages += turn if message.clear_at == "never" or index >= last_user else []
        return messages

    def _turn(self, message: InputMessage, param: str) -> list[Json]:
        if isinstance(message.content, str):
            return [{"role": message.role, "content": message.content}]
        thoughts, calls, results, others = [], [], [], []
        for index, block in enumerate(required(message.content, param)):
            if block.type in ("thinking", "redacted_thinking") and message.role == "assistant":
                thoughts.append(block.thinking or hidden_in(block.signature))
            elif block.type == "tool_use" and message.role == "assistant":
                name = required(block.name, f"{param}.{index}.name")
                calls.append({"id": block.id, "function": {"name": name, "arguments": block.input}})
            elif block.type == "tool_result" and message.role == "user":
                parts = self._result(block.content, f"{param}.{index}.content")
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

    def _result(self, content: str | list[ContentBlock], param: str) -> list[Json]:
        if isinstance(content, str):
            return self._parts(content, param)
        parts = []
        for block in content:
            if block.type == "image" and not self._takes_images:
                parts.append(unreadable_result("an image"))
            elif block.type == "document" and _source(block).get("type") in ("base64", "url"):
                parts.append(unreadable_result("a PDF"))
            else:
                parts += self._parts([block], param)
        return parts

    def _parts(self, content: str | list[ContentBlock], param: str) -> list[Json]:
        if isinstance(content, str):
            return [{"type": "text", "text": content}]
        parts = []
        for block in content:
            if block.type == "image":
                parts.append(_image(block, param))
            elif block.type == "search_result" or (block.type == "document" and "content" in _source(block)):
                found = block if block.type == "search_result" else parse(ContentBlock, _source(block))
                origin = block.source if isinstance(block.source, str) else None
                parts += [{"type": "text", "text": text} for text in (block.title, block.context, origin) if text]
                parts += self._parts(found.content, param)
            else:
                parts.append({"type": "text", "text": self._block_text(block, param)})
        return parts

    def _block_text(self, block: ContentBlock, param: str) -> str:
        if block.type == "text" and block.text is not None:
            return block.text
        if block.type == "document" and _source(block).get("type") == "text":
            return "\n".join(filter(None, [block.title, block.context, str(_source(block).get("data", ""))]))
        name = block.tool_name or block.tool.get("name")
        if block.type == "tool_addition" and isinstance(definition := block.tool.get("definition"), dict):
            self._define(tool := parse(MessagesTool, definition), f"{param}.tool.definition")
            if (name := tool.name) not in self.tools:
                return ""
        if block.type in ("tool_reference", "tool_addition") and isinstance(name, str):
            self.loaded_tools.add(name)
            return f"The tool {name} is now available."
        if block.type == "tool_removal" and isinstance(name, str):
            self.loaded_tools.discard(name)
            return f"The tool {name} is no longer available."
        raise unsupported_part(block.type, param)


def _source(block: ContentBlock) -> Json:
    return block.source if isinstance(block.source, dict) else {}


def _image(block: ContentBlock, param: str) -> Json:
    source = _source(block)
    if source.get("type") == "base64" and isinstance(source.get("data"), str):
        return image_part(f"data:;base64,{source['data']}")
    if source.get("type") == "url" and isinstance(source.get("url"), str):
        return image_part(source["url"])
    raise RequestError(f"{param} has an image whose source is neither base64 data nor a URL.", param)
