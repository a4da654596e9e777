"""Splits an assistant's text, as it arrives, into thinking, the answer and tool calls."""

from collections.abc import Collection
from dataclasses import dataclass, field

from tsllm.text.markers import MarkerScanner
from tsllm.text.tool_calls import ToolCall, ToolFormat

THINK, END_THINK = "<think>", "</think>"


@dataclass
class AssistantDelta:
    reasoning: str = ""
    content: str = ""
    calls: list[ToolCall] = field(default_factory=list)


class AssistantParser:
    """Where the pieces split makes no difference. Calls are held to the end, and given only if they are whole."""

    def __init__(
        self, tools: ToolFormat | None, names: Collection[str] = (), *, may_think: bool = True, thinking: bool = False
    ) -> None:
        self._tools = tools
        self._names = names
        self._may_think = may_think and not thinking
        self._after_thinking = thinking
        self._state = self._thinking if thinking else self._opening
        self._end_of_thinking = MarkerScanner([END_THINK])
        self._start_of_calls = MarkerScanner(tools.markers if tools else ())
        self._held = ""
        self._parts = AssistantDelta()

    def push(self, text: str, *, last: bool = False) -> AssistantDelta:
        self._state(text, last)
        parts, self._parts = self._parts, AssistantDelta()
        return parts

    def _opening(self, text: str, last: bool) -> None:
        self._held += text
        start = self._held.lstrip()
        if not last and (not start or (self._may_think and THINK.startswith(start))):
            return
        text, self._held = start if self._after_thinking else self._held, ""
        if self._may_think and start.startswith(THINK):
            self._may_think, self._after_thinking = False, True
            self._state, text = self._thinking, start.removeprefix(THINK)
        else:
            self._state = self._calling if self._tools and start.startswith(self._tools.openers) else self._answering
        self._state(text, last)

    def _thinking(self, text: str, last: bool) -> None:
        clear, marker, rest = self._end_of_thinking.push(text)
        self._parts.reasoning += clear + (self._end_of_thinking.flush() if last else "")
        if marker:
            self._state = self._opening
            self._state(rest, last)

    def _answering(self, text: str, last: bool) -> None:
        clear, marker, rest = self._start_of_calls.push(text)
        clear = self._held + clear + (self._start_of_calls.flush() if last else "")
        # Blank space before a call belongs to the call.
        shown = clear.rstrip() if self._tools and (marker or not last) else clear
        self._parts.content += shown
        self._held = clear[len(shown) :]
        if marker:
            self._state = self._calling
            self._state(marker + rest, last)

    def _calling(self, text: str, last: bool) -> None:
        self._held += text
        if last:
            assert self._tools
            calls, prose = self._tools.parse(self._held)
            if not all(call.name in self._names for call in calls):
                calls, prose = [], self._held
            self._parts.calls += calls
            self._parts.content += prose
