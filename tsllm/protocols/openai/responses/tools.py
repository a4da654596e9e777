"""A Responses request's tools, as the functions of a chat."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from tsllm.errors import RequestError, shown
from tsllm.protocols.chat.agent_tools import forced_hosted_tool, unknown_tool_type
from tsllm.protocols.http.fields import Json, required
from tsllm.protocols.openai.responses.schemas import ResponsesTool, ResponsesToolChoice

SEARCH = "tool_search"  # the type of the tool with which a client finds further tools, and its name for the model

# Prefixes of the tool types that OpenAI's servers run. Some types end in a date.
_HOSTED = ("web_search", "file_search", "code_interpreter", "image_generation", "mcp", "clock", "programmatic_", SEARCH)
_CUSTOM_PARAMETERS = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class ToolName(NamedTuple):
    """The client's name for a tool. The model gets one flat name instead, such as NAMESPACE__NAME."""

    name: str
    namespace: str | None = None
    # A custom tool takes one free text, which the model writes as the argument "input".
    kind: Literal["function", "custom", "search"] = "function"


def flat_name(name: str, namespace: str | None) -> str:
    return f"{namespace}__{name}" if namespace else name


class Toolbox:
    """The tools of a request and of its items. Hosted ones are left out, as if the model had not chosen them."""

    def __init__(self) -> None:
        self.functions: dict[str, Json] = {}
        self.names: dict[str, ToolName] = {}
        self._hosted: list[str] = []

    def add(self, tools: Sequence[ResponsesTool], param: str, group: ResponsesTool | None = None) -> list[str]:
        """Return the names by which the model knows them."""
        added: list[str] = []
        for index, tool in enumerate(tools):
            if tool.type == "namespace" and not group:
                required(tool.name, f"{param}.{index}.name")
                added += self.add(tool.tools, f"{param}.{index}.tools", tool)
            elif tool.type in ("function", "custom") or (tool.type == SEARCH and tool.execution == "client"):
                added.append(self._add_function(tool, f"{param}.{index}", group))
            elif tool.type.startswith(_HOSTED):
                self._hosted.append(tool.type)
            else:
                raise unknown_tool_type(tool.type, f"{param}.{index}")
        return added

    def choice(self, choice: str | ResponsesToolChoice) -> str | Json:
        """A chat's tool_choice."""
        if choice == "required" and self._hosted and not self.functions:
            raise forced_hosted_tool(self._hosted[0])
        if isinstance(choice, str):
            return choice
        if choice.type != "allowed_tools":
            return self._named(choice)
        own = [tool for tool in choice.tools if not self._is_hosted(tool)]
        listed = own or (choice.tools if choice.mode == "required" else [])
        return {"type": choice.type, choice.type: {"mode": choice.mode, "tools": list(map(self._named, listed))}}

    def _add_function(self, tool: ResponsesTool, param: str, group: ResponsesTool | None) -> str:
        if tool.type == SEARCH:
            own = ToolName(SEARCH, kind="search")
        else:
            name = required(tool.name, f"{param}.name")
            own = ToolName(name, group.name if group else None, "custom" if tool.type == "custom" else "function")
        name = flat_name(own.name, own.namespace)
        if self.names.setdefault(name, own) != own:
            raise RequestError(f"{param} and another tool would both be called {shown(name)}.", f"{param}.name")
        grammar = (tool.format or {}).get("definition")
        descriptions = [group and group.description, tool.description]
        descriptions.append(grammar and f"The input follows this grammar:\n{grammar}")
        self.functions[name] = {
            "name": name,
            "description": "\n".join(map(str, filter(None, descriptions))) or None,
            "parameters": _CUSTOM_PARAMETERS if own.kind == "custom" else tool.parameters,
            "strict": tool.strict or None,
        }
        return name

    def _is_hosted(self, choice: ResponsesToolChoice) -> bool:
        return choice.type.startswith(_HOSTED) and choice.type not in self.names

    def _named(self, choice: ResponsesToolChoice) -> Json:
        if self._is_hosted(choice):
            raise forced_hosted_tool(choice.type)
        if choice.type not in ("function", "custom", SEARCH):
            raise unknown_tool_type(choice.type, "tool_choice")
        name = SEARCH if choice.type == SEARCH else required(choice.name, "tool_choice.name")
        return {"type": "function", "function": {"name": flat_name(name, choice.namespace)}}
