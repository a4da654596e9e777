"""Which tools a reply may call, and whether it must."""

from dataclasses import dataclass

from tsllm.errors import RequestError, shown
from tsllm.protocols.openai.schemas import ChatRequest
from tsllm.structured.call_grammar import Signature

MAX_REQUIRED_CALLS = 8  # in one turn; a small model would go on calling until max_tokens


@dataclass(frozen=True)
class ToolPlan:
    functions: list[Signature]
    required: bool
    most_calls: int | None
    is_enforced: bool  # a call that the model chooses to make needs a grammar too

    @classmethod
    def of(cls, request: ChatRequest) -> "ToolPlan":
        functions = [tool.function for tool in request.tools]
        offered = {f.name: Signature(f.name, f.parameters, bool(f.strict)) for f in functions}
        choice, several = request.tool_choice, request.parallel_tool_calls
        if isinstance(choice, str):
            names, required = [] if choice == "none" else list(offered), choice == "required"
        elif choice.type == "function" and choice.function:
            names, required, several = [choice.function.name], True, False
        elif choice.type == "allowed_tools" and choice.allowed_tools:
            names = list(dict.fromkeys(tool.function.name for tool in choice.allowed_tools.tools))
            required = choice.allowed_tools.mode == "required"
        else:
            raise RequestError(f"tool_choice.{choice.type} is required.", "tool_choice")
        if unknown := [name for name in names if name not in offered]:
            raise RequestError(f"tool_choice names {shown(unknown[0])}, which is not among the tools.", "tool_choice")
        if required and not names:
            raise RequestError("tool_choice requires a call, but there are no tools.", "tool_choice")
        allowed = [offered[name] for name in names]
        most_calls = 0 if offered and not allowed else None if several else 1
        return cls(allowed, required, most_calls, any(f.strict or len(allowed) < len(offered) for f in allowed))
