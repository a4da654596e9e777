"""The fields of a Messages request. Blocks of every type share a class, and the reader checks the rest."""

from typing import Any, Literal

from pydantic import Field

from tsllm.protocols.http.fields import Items, Object, OpenObject
from tsllm.protocols.openai.schemas import MAX_MESSAGES, MAX_TOOLS, SamplingRequest
from tsllm.text.templates.effort import Effort


class ContentBlock(OpenObject):
    type: str
    text: str | None = None
    thinking: str = ""
    signature: str = ""
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] = {}
    tool_use_id: str | None = None
    content: str | Items["ContentBlock"] = ""
    is_error: bool = False
    tool_name: str | None = None
    tool: dict[str, Any] = {}
    source: dict[str, Any] | str = {}
    title: str | None = None
    context: str | None = None


class InputMessage(OpenObject):
    role: Literal["user", "assistant", "system"]
    content: str | Items[ContentBlock] | None = None
    # Of a system message.
    clear_at: Literal["never", "next_user_message"] = "never"
    output_config: "OutputConfig | None" = None


class MessagesTool(OpenObject):
    type: str = "custom"
    name: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    input_examples: list[Any] = []
    strict: bool | None = None
    defer_loading: bool = False


class MessagesToolChoice(Object):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False


class ThinkingConfig(Object):
    without_effect = ("block_binding",)  # no block is bound to its conversation here
    # "between_tools" asks for progress updates for the user, and no thinking.
    type: Literal["enabled", "adaptive", "disabled", "between_tools"]
    budget_tokens: int | None = Field(default=None, ge=0)
    display: str = "summarized"  # Claude Code sends values that no client library lists yet


class OutputFormat(Object):
    type: Literal["json_schema"]
    definition: dict[str, Any] = Field(alias="schema")


class TaskBudget(Object):
    without_effect = ("remaining",)  # it changes with every request, and would spoil the prefix cache
    type: Literal["tokens"]
    total: int = Field(ge=0)


class OutputConfig(Object):
    task_budget: TaskBudget | None = None  # advice to the model, and no limit
    effort: Effort | None = None
    format: OutputFormat | None = None


class ContextEdit(OpenObject):
    type: str


class ContextManagement(Object):
    edits: Items[ContextEdit] = []


class MessagesRequest(SamplingRequest):
    # These are about bills, and about refusals and time limits that this server does not have.
    without_effect = ("billing_policy", "fallbacks", "fallback_credit_token", "server_timeout_minutes", "resumption")
    messages: Items[InputMessage] = Field(min_length=1, max_length=MAX_MESSAGES)
    system: str | Items[ContentBlock] = ""
    max_tokens: int | None = Field(default=None, ge=0)
    stop_sequences: Items[str] = []
    tools: Items[MessagesTool] = Field(default=[], max_length=8 * MAX_TOOLS)  # most of them deferred
    tool_choice: MessagesToolChoice | None = None
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None  # its name in the beta
    context_management: ContextManagement | None = None
    chat_template_kwargs: dict[str, Any] = {}
