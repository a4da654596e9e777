"""The fields of a Responses request. Items and tools of every type share a class, and the reader checks the rest."""

from typing import Any, Literal

from pydantic import Field

from tsllm.protocols.http.fields import Items, Object, OpenObject
from tsllm.protocols.openai.schemas import MAX_TOOLS, ContentPart, SamplingRequest, Verbosity
from tsllm.text.templates.effort import Effort


class ResponsesTool(OpenObject):
    type: str
    name: str | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: dict[str, Any] | None = None
    tools: Items["ResponsesTool"] = Field(default=[], max_length=MAX_TOOLS)
    execution: str = "server"  # of a tool_search


class ResponsesToolChoice(OpenObject):
    type: str
    name: str | None = None
    namespace: str | None = None
    mode: Literal["auto", "required"] = "auto"
    tools: Items["ResponsesToolChoice"] = Field(default=[], max_length=MAX_TOOLS)


class Reasoning(Object):
    without_effect = ("summary", "generate_summary")  # the whole thinking is returned, and never a summary
    effort: Effort | None = None
    context: Literal["auto", "current_turn", "all_turns"] = "auto"
    mode: Literal["standard"] = "standard"


class Text(Object):
    format: dict[str, Any] = {"type": "text"}
    verbosity: Verbosity = "medium"


class Part(ContentPart):
    # Codex passes on what one agent's model wrote for another under this name. Only OpenAI's models encrypt it.
    encrypted_content: str | None = None


class Item(OpenObject):
    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | Items[Part] | None = None
    summary: Items[Part] = []
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | dict[str, Any] | None = None
    input: str | None = None
    output: str | Items[Part] | None = None
    tools: Items[ResponsesTool] | dict[str, Any] = []  # an object in a configuration_update
    reasoning: Reasoning | None = None
    text: Text | None = None


class ResponsesRequest(SamplingRequest):
    without_effect = ("stream_options", "access_programs", "max_tool_calls")  # which counts only hosted tools
    input: str | Items[Item]
    instructions: str | None = None
    max_output_tokens: int | None = None
    stop: str | Items[str] = []
    tools: Items[ResponsesTool] = Field(default=[], max_length=MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | ResponsesToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning | None = None
    text: Text | None = None
    include: Items[str] = []
    truncation: Literal["disabled", "auto"] = "disabled"
    chat_template_kwargs: dict[str, Any] = {}
    thinking_token_budget: int | None = None
