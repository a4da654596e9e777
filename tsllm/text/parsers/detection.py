"""Detects a model's dialect: the syntax in which it writes thinking and tool calls.

A chat template renders a past turn in the syntax that its model writes. So we render a sample turn, and look for the
parser that reads it back.
"""

import json
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

from tsllm.errors import ModelError, RequestError
from tsllm.text.parsers.assistant import AssistantParser
from tsllm.text.parsers.dialects import CALLS, THINK, THINKING, json_calls
from tsllm.text.parsers.events import Event, EventQueue, Parser
from tsllm.text.parsers.response_template import ResponseTemplate, ResponseTemplateParser
from tsllm.text.parsers.syntax import Calls, Thinking, first_tag, pattern_of
from tsllm.text.templates.capabilities import PROBE_ARGUMENTS, PROBE_NAME, PROBE_SCHEMA, PROBE_TOOLS, Prober, probe_call

_SCHEMAS = {PROBE_NAME: PROBE_SCHEMA}
_PROBE_EVENTS = [Event("call", PROBE_NAME), Event("arguments", json.dumps(PROBE_ARGUMENTS))]
_PROBE_IDS = ("call00000", f"functions.{PROBE_NAME}:0")  # Kimi's template names the function only in the id
_MARKED_JSON = re.compile(
    r'(<[^<>\s]+>|\[[A-Z_]+\])\s*(\[\s*)?\{\s*"name".*\}\s*\]?\s*(</[^<>\s]+>|\[/[A-Z_]+\])?', re.S
)
_ALL_ON = {"enable_thinking": True, "thinking": True}


@dataclass(frozen=True)
class Dialect:
    """How one model writes its replies."""

    name: str | None  # of its syntax for tool calls; None if that is unknown
    calls: Calls | None
    thinking: Thinking = THINK
    thinks: bool = False  # its template or its vocabulary has thinking markers
    template_thinks: bool = False  # its template has them
    # The model's own response_template, used for replies that no grammar constrains.
    shipped: ResponseTemplate | None = None


def find_dialect(prober: Prober, vocabulary: Collection[str], setting: str, shipped: object) -> Dialect:
    """`vocabulary` has the tokenizer's added tokens, `setting` is tool_call_parser, `shipped` a response_template."""
    name, calls = (setting, CALLS[setting]) if setting != "auto" else _find_calls(prober, vocabulary)
    if calls and calls.objects and _has_late_id(prober):
        calls = replace(calls, id_form="{id}", has_late_id=True)
    dialect = _with_thinking(Dialect(name, calls), prober, vocabulary)
    if shipped is None or setting != "auto":
        return dialect
    try:
        template = ResponseTemplate(shipped)
    except (ValueError, TypeError, ImportError) as error:
        raise ModelError(
            f"The response_template in tokenizer_config.json cannot be run: {error} To read replies without it, name "
            "one of the dialects in docs/agents.md with --set tool_call_parser=NAME."
        ) from None
    if template.thinking and template.thinking.close != dialect.thinking.close:
        dialect = replace(dialect, thinking=template.thinking, thinks=True)
    if _reads_alike(template, dialect):
        return dialect
    if not template.has_calls:  # then it reads only the replies that may have none
        return replace(dialect, shipped=template)
    return replace(dialect, name="response_template", calls=None, shipped=template)


def _find_calls(prober: Prober, vocabulary: Collection[str]) -> tuple[str | None, Calls | None]:
    capabilities, user = prober.capabilities, prober.turn("user")
    if capabilities.arguments:
        found = (_writer_of(_calling_turn(prober, call_id)) for call_id in _PROBE_IDS)
        return next(((name, calls) for name, calls in found if calls), (None, None))

    result = prober.turn("tool")
    shown = prober.render([user, prober.turn("assistant"), result], PROBE_TOOLS) or prober.render([user], PROBE_TOOLS)
    shown += prober.render([prober.turn("system", tools="[]"), user])
    for place in (shown, vocabulary):
        for name, calls in CALLS.items():
            if any(hint in place for hint in calls.hints):
                return name, calls
    # A model whose template shows tools was trained on some syntax. One whose template does not is taught one.
    return (None, None) if capabilities.tools else ("hermes", CALLS["hermes"])


def _calling_turn(prober: Prober, call_id: str) -> str:
    user, call = prober.turn("user"), probe_call(PROBE_ARGUMENTS, prober.capabilities.arguments or "object", call_id)
    assistant = {"role": "assistant", "content": "", "tool_calls": [call]}
    whole = prober.render([user, assistant], PROBE_TOOLS, add_generation_prompt=False)
    return whole.removeprefix(prober.render([user], PROBE_TOOLS)).rpartition(user["content"])[2]


def _has_late_id(prober: Prober) -> bool:
    return f'"id": "{_PROBE_IDS[0]}"' in _calling_turn(prober, _PROBE_IDS[0]).partition("0042")[2]


def _writer_of(turn: str) -> tuple[str | None, Calls | None]:
    """The syntax that parses the probe's call out of a turn.

    If several do, prefer the one that writes it exactly so.
    """
    readers = {name: calls for name, calls in CALLS.items() if _reads_probe(calls, turn)}
    if not readers and (found := _MARKED_JSON.search(turn)):
        derived = json_calls(found[1], found[3] or "", listed=bool(found[2]))
        readers = {"derived": derived} if _reads_probe(derived, turn) else {}

    def likeness(name: str) -> tuple[bool, bool]:
        calls = readers[name]
        is_exact = calls.write([(PROBE_NAME, PROBE_ARGUMENTS)]) in turn
        return is_exact, any(pattern_of(calls.begin + head).search(turn) for head in calls.heads)

    name = max(readers, key=likeness, default=None)
    return name, readers[name] if name else None


def _reads_probe(calls: Calls, turn: str) -> bool:
    events = _events(AssistantParser(None, calls, _SCHEMAS), turn)
    return [event for event in events if event.kind != "text"] == _PROBE_EVENTS


def _with_thinking(dialect: Dialect, prober: Prober, vocabulary: Collection[str]) -> Dialect:
    user = prober.turn("user")
    thoughtful = prober.turn("assistant", reasoning_content="Hm.")
    in_parts = {
        "role": "assistant",
        "content": [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "."}],
    }
    shown = prober.render([user], None, _ALL_ON) + prober.render([user], None, dict.fromkeys(_ALL_ON, False))
    calling = thoughtful | {"tool_calls": [probe_call({}, "object")]}
    for assistant in (thoughtful, in_parts, calling):
        shown += prober.render([user, assistant], None, _ALL_ON, add_generation_prompt=False)
    for place in (shown, vocabulary):
        for thinking in THINKING.values():
            if all(marker in place for marker in (first_tag(thinking.open), *thinking.frame_markers[:1])):
                return replace(dialect, thinking=thinking, thinks=True, template_thinks=place is shown)
    return dialect


def _reads_alike(template: ResponseTemplate, dialect: Dialect) -> bool:
    """Whether the model's response_template parses sample replies in this dialect as our parser does."""
    thinking, calls = dialect.thinking, dialect.calls
    thought = f"{thinking.open}Hm.{thinking.close}{thinking.after}" if dialect.thinks else ""
    samples = [f"{thought}{thinking.answer}Yes."]
    if template.has_calls:
        if calls is None:
            return False
        samples.append(thought + calls.write([(PROBE_NAME, PROBE_ARGUMENTS)]))
    try:
        return all(
            _events(ResponseTemplateParser(template, "", _SCHEMAS), sample)
            == _events(AssistantParser(thinking, calls, _SCHEMAS), sample)
            for sample in samples
        )
    except RequestError:
        return False


def _events(parser: Parser, text: str) -> list[Event]:
    return _joined([*parser.push(text), *parser.finish(cut=False)])


def _joined(events: Iterable[Event]) -> list[Event]:
    queue = EventQueue()
    for event in events:
        queue.add(*event)
    return queue.take()
