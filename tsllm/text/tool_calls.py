"""The forms in which models write tool calls."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple


class ToolCall(NamedTuple):
    name: str
    arguments: str  # JSON


def _refuse_constant(name: str) -> None:
    raise ValueError(name)


_DECODER = json.JSONDecoder(parse_constant=_refuse_constant, strict=False)
_HERMES_GAP = re.compile(r"(?:\s|</?tool_call>)*")
_LLAMA_GAP = re.compile(r"(?:[\s;,]|<\|python_tag\|>)*")
_MISTRAL_GAP = re.compile(r"(?:\s|\[TOOL_CALLS\])*")
_MISTRAL_NAME = re.compile(r"([\w.-]+)\s*(?:\[CALL_ID\]\w+)?(?:\[ARGS\])?\s*(?=\{)")


def _call(value: Any) -> ToolCall:
    arguments = value.get("arguments", value.get("parameters", {}))
    if isinstance(arguments, str):
        arguments = _DECODER.decode(arguments)
    if not isinstance(value["name"], str) or not isinstance(arguments, dict):
        raise ValueError(value)
    return ToolCall(value["name"], json.dumps(arguments, ensure_ascii=False, allow_nan=False))


def _calls(text: str, gap: re.Pattern[str], named: re.Pattern[str] | None = None) -> Iterator[ToolCall | str]:
    """JSON values are read as such, so a marker inside one of their strings ends nothing."""
    at = 0
    while (skipped := gap.match(text, at)) and (at := skipped.end()) < len(text):
        name = named.match(text, at) if named else None
        if not name and text[at] not in "{[":
            yield text[at:]
            return
        value, at = _DECODER.raw_decode(text, name.end() if name else at)
        if name:
            value = {"name": name[1], "arguments": value}
        yield from map(_call, value if isinstance(value, list) else [value])


@dataclass(frozen=True)
class ToolFormat:
    markers: tuple[str, ...]  # calls start at one of these, anywhere
    openers: tuple[str, ...]  # or the reply starts with one of these
    special_tokens: tuple[str, ...]  # that must not be dropped from the text
    read: Callable[[str], Iterator[ToolCall | str]]

    def parse(self, text: str) -> tuple[list[ToolCall], str]:
        """The calls in `text` and any prose after them. Text that is not well-formed calls is all prose."""
        try:
            parts = list(self.read(text))
        except (ValueError, KeyError, AttributeError, RecursionError):
            return [], text
        calls = [part for part in parts if isinstance(part, ToolCall)]
        return calls, "".join(part for part in parts if isinstance(part, str)) if calls else text


FORMATS = {
    "hermes": ToolFormat(("<tool_call>",), (), ("<tool_call>", "</tool_call>"), lambda t: _calls(t, _HERMES_GAP)),
    "llama3_json": ToolFormat(("<|python_tag|>",), ("{",), ("<|python_tag|>",), lambda t: _calls(t, _LLAMA_GAP)),
    "mistral": ToolFormat(
        ("[TOOL_CALLS]",), (), ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"), lambda t: _calls(t, _MISTRAL_GAP, _MISTRAL_NAME)
    ),
}
# What a grammar makes any model write, when a call is required.
BARE_JSON = ToolFormat((), ("{", "["), (), lambda text: _calls(text, _LLAMA_GAP))


def format_for(template: str) -> ToolFormat:
    """A template writes earlier calls as its model writes new ones."""
    if "[TOOL_CALLS]" in template:
        return FORMATS["mistral"]
    if "<tool_call>" not in template and "<|start_header_id|>" in template and "tools" in template:
        return FORMATS["llama3_json"]
    return FORMATS["hermes"]
