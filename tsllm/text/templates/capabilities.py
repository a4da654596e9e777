"""Finds a chat template's capabilities by rendering probes.

A probe is a test conversation in which each text is a unique sentinel, such as "probe3x". If a sentinel is missing from
the output, the template dropped that text.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from tsllm.errors import RequestError
from tsllm.text.templates.chat_template import ChatTemplate, Message

Tool = dict[str, Any]  # as OpenAI's chat API has it

PROBE_NAME = "probe_function"
PROBE_ARGUMENTS = {"count": 7, "word": "0042"}
_PROPERTIES = {"count": {"type": "integer", "description": "A"}, "word": {"type": "string", "description": "B"}}
PROBE_SCHEMA = {"type": "object", "properties": _PROPERTIES, "required": ["word"]}
PROBE_TOOLS: list[Tool] = [
    {"type": "function", "function": {"name": PROBE_NAME, "description": "Probes.", "parameters": PROBE_SCHEMA}}
]
_LONG_CONVERSATION = "user" + " assistant user" * 64
_SENTINEL = re.compile(r"probe\d+x", re.IGNORECASE)


def sentinel(number: int) -> str:
    return f"probe{number}x"


def sentinels_in(value: Any) -> set[str]:
    return {found.lower() for found in _SENTINEL.findall(str(value))}


def without_sentinels(text: str) -> str:
    return _SENTINEL.sub("x", text)


def after_sentinels(text: str) -> list[str]:
    """The text that follows each sentinel, up to the next one."""
    return _SENTINEL.split(text)[1:]


def as_parts(messages: Sequence[Message]) -> list[Message]:
    return [
        message | {"content": [{"type": "text", "text": text}]} if isinstance(text := message.get("content"), str)
        else message
        for message in messages
    ]  # fmt: skip


@dataclass(frozen=True)
class TemplateCapabilities:
    """What a template can render without losing any text."""

    parts: bool = False  # it needs each text as a list of parts
    string_roles: frozenset[str] = frozenset()  # the roles whose content must be a string, and not a list of parts
    history: bool = True  # it keeps every turn of a long conversation; if not, each prompt is checked for lost messages
    system: bool = True
    late_system: bool = True  # it keeps a system message that is not the first message
    developer: bool = False  # it treats "developer" as a role of its own
    names: bool = False  # it prints each message's `name`
    any_order: bool = True  # turns need not alternate
    tools: Literal["variable", "system"] | None = None  # where it reads the tool definitions from
    # The form that it needs for past calls' arguments; None if it drops calls.
    arguments: Literal["object", "json"] | None = None
    results: bool = False  # it renders messages with the role "tool"
    parallel: bool = True  # several calls in a turn
    text_with_calls: bool = True
    user_after_results: bool = True
    any_id: bool = True  # Mistral's need nine letters or digits


class Prober:
    """Renders probes. A template that refuses one gives the empty string."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._count = 0
        self._parts = False
        if not self._keeps([self.turn("user")]):
            self._parts = True
            self._parts = self._keeps([self.turn("user")])
        self.capabilities = self._find_capabilities()

    def render(
        self,
        messages: Sequence[Message],
        tools: list[Tool] | None = None,
        variables: Mapping[str, Any] | None = None,
        *,
        add_generation_prompt: bool = True,
    ) -> str:
        try:
            return self._template.render(
                as_parts(messages) if self._parts else messages,
                tools=tools,
                add_generation_prompt=add_generation_prompt,
                variables={"strftime_now": lambda form: "1 January 2000", **(variables or {})},
            )
        except RequestError:
            return ""

    def turn(self, role: str, **more: Any) -> Message:
        return {"role": role, "content": self._next(), **more}

    def _next(self) -> str:
        self._count += 1
        return sentinel(self._count)

    def _keeps(self, messages: list[Message], tools: list[Tool] | None = None) -> bool:
        return sentinels_in(messages) <= sentinels_in(self.render(messages, tools))

    def _keeps_roles(self, roles: str) -> bool:
        return self._keeps([self.turn(role) for role in roles.split()])

    def _find_capabilities(self) -> TemplateCapabilities:
        tools = self._place_of_tools()
        forms: list[Literal["object", "json"]] = ["object", "json"]
        form = next((form for form in forms if self._keeps(self._round(form)[:2], PROBE_TOOLS)), None)

        def keeps_round(**options: Any) -> bool:
            closing = [self.turn("assistant"), self.turn("user")]
            return self._keeps([*self._round(form, **options), *closing], PROBE_TOOLS)

        single_turn = TemplateCapabilities(
            parts=self._parts,
            string_roles=frozenset(filter(self._needs_string, ("system", "developer", "user", "assistant", "tool"))),
            names=self._keeps([self.turn("user", name=self._next())]),
            tools=tools,
            arguments=form,
        )
        if not self._keeps_roles("user assistant user"):
            return replace(single_turn, history=False, results=bool(form))
        return replace(
            single_turn,
            history=self._keeps_roles(_LONG_CONVERSATION),
            system=self._keeps_roles("system user"),
            late_system=self._keeps_roles("system system user system assistant user"),
            developer=self._knows_developer(),
            any_order=self._keeps_roles("assistant user user assistant assistant user"),
            # A template that knows nothing of tools may print any role, though its model has never seen this one.
            results=bool(form or tools == "variable") and keeps_round() and self._marks_results(form),
            parallel=not form or keeps_round(calls=2),
            text_with_calls=not form or keeps_round(text=True),
            user_after_results=not form or self._keeps([*self._round(form), self.turn("user")], PROBE_TOOLS),
            any_id=not form or keeps_round(prefix="toolu_01"),
        )

    def _needs_string(self, role: str) -> bool:
        if role == "tool":
            messages = self._round("object")
        else:
            roles = {"user": ["user"], "assistant": ["user", role, "user"]}.get(role, [role, "user"])
            messages = [self.turn(each) for each in roles]
        own = sentinels_in([message["content"] for message in messages if message["role"] == role])
        listed = self.render([as_parts([message])[0] if message["role"] == role else message for message in messages])
        is_lost = not own <= sentinels_in(listed) or bool(re.search(r"""["']type["']: ["']text""", listed))
        return is_lost and self._keeps([self.turn("user")])

    def _place_of_tools(self) -> Literal["variable", "system"] | None:
        if PROBE_NAME in self.render([self.turn("user")], PROBE_TOOLS):
            return "variable"
        system = self.turn("system", tools=json.dumps(PROBE_TOOLS))
        return "system" if PROBE_NAME in self.render([system, self.turn("user")]) else None

    def _knows_developer(self) -> bool:
        first, user = self.turn("developer"), self.turn("user")
        own, unknown = (self.render([first | {"role": role}, user]) for role in ("developer", "stranger"))
        is_echo = own.lower() == unknown.lower().replace("stranger", "developer")
        is_system = own == self.render([first | {"role": "system"}, user])
        return first["content"] in own and not is_echo and not is_system

    def _marks_results(self, form: str | None) -> bool:
        """Whether a tool result looks different from a user message.

        In SmolLM3's template it does not, which confuses the model.
        """
        *asked, result = self._round(form)
        as_user = {"role": "user", "content": result["content"]}
        return self.render([*asked, result], PROBE_TOOLS) != self.render([*asked, as_user], PROBE_TOOLS)

    def _round(self, form: str | None, *, calls: int = 1, text: bool = False, prefix: str = "") -> list[Message]:
        """A question, the calls that it leads to, and their results."""
        ids = [f"{prefix}call{index:05}" for index in range(calls)]
        assistant = self.turn("assistant")
        if form:
            assistant["content"] *= text
            assistant["tool_calls"] = [probe_call({"word": self._next()}, form, call_id) for call_id in ids]
        return [self.turn("user"), assistant, *(self.turn("tool", tool_call_id=i, name=PROBE_NAME) for i in ids)]


def probe_call(arguments: dict[str, Any], form: str, call_id: str = "call00000") -> dict[str, Any]:
    function = {"name": PROBE_NAME, "arguments": json.dumps(arguments) if form == "json" else arguments}
    return {"id": call_id, "type": "function", "function": function}
