"""Which tools a reply may call, and the schema that makes it call one."""

from dataclasses import dataclass
from typing import Any

from tsllm.errors import RequestError, shown
from tsllm.protocols.schemas import ChatRequest, Function

MAX_REQUIRED_CALLS = 8  # in one turn; a small model would go on calling until max_tokens


@dataclass(frozen=True)
class ToolPlan:
    functions: list[Function]
    required: bool
    several: bool

    @classmethod
    def of(cls, request: ChatRequest) -> "ToolPlan":
        offered = {tool.function.name: tool.function for tool in request.tools}
        choice, several = request.tool_choice, request.parallel_tool_calls
        if isinstance(choice, str):
            names, required = [] if choice == "none" else list(offered), choice == "required"
        elif choice.type == "function" and choice.function:
            names, required, several = [choice.function.name], True, False
        elif choice.type == "allowed_tools" and choice.allowed_tools:
            names = [tool.function.name for tool in choice.allowed_tools.tools]
            required = choice.allowed_tools.mode == "required"
        else:
            raise RequestError(f"tool_choice.{choice.type} is required.", "tool_choice")
        if unknown := [name for name in names if name not in offered]:
            raise RequestError(f"tool_choice names {shown(unknown[0])}, which is not among the tools.", "tool_choice")
        if required and not names:
            raise RequestError("tool_choice requires a call, but there are no tools.", "tool_choice")
        return cls([offered[name] for name in names], required, several)

    def schema(self) -> dict[str, Any]:
        """Of one call, or of a list of calls."""
        definitions = {f"tool{i}": _arguments(f, f"#/$defs/tool{i}") for i, f in enumerate(self.functions)}
        calls = [
            {
                "type": "object",
                "properties": {"name": {"const": function.name}, "arguments": {"$ref": f"#/$defs/{key}"}},
                "required": ["name", "arguments"],
                "additionalProperties": False,
            }
            for key, function in zip(definitions, self.functions, strict=True)
        ]
        if self.several:
            calls = [
                *calls,
                {"type": "array", "items": {"anyOf": calls}, "minItems": 1, "maxItems": MAX_REQUIRED_CALLS},
            ]
        return {"$defs": definitions, "anyOf": calls}


def _arguments(function: Function, home: str) -> dict[str, Any]:
    """Unless the schema says otherwise, a function takes only the arguments that it lists."""
    schema = function.parameters or {"properties": {}}
    closed = {"additionalProperties": False} if "properties" in schema else {}
    return {"type": "object", **closed, **_moved(schema, home)}


def _moved(schema: Any, home: str) -> Any:
    """With references to its own root pointing at its new place."""
    if isinstance(schema, list):
        return [_moved(item, home) for item in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {key: _moved(value, home) for key, value in schema.items()}
    if isinstance(reference := schema.get("$ref"), str) and reference.startswith("#"):
        moved["$ref"] = home + reference[1:]
    return moved
