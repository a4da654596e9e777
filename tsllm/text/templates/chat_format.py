"""A model's chat format: renders a whole conversation into a prompt, and knows the reply's dialect."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from tsllm.errors import RequestError
from tsllm.settings import Settings
from tsllm.text.parsers.detection import find_dialect
from tsllm.text.parsers.dialects import CALLS
from tsllm.text.templates.capabilities import (
    Prober,
    TemplateCapabilities,
    Tool,
    sentinel,
    sentinels_in,
    without_sentinels,
)
from tsllm.text.templates.chat_template import ChatTemplate, Message
from tsllm.text.templates.control import find_markers
from tsllm.text.templates.effort import Effort, EffortSwitches
from tsllm.text.templates.guard import Guard
from tsllm.text.templates.images import ImageMarkup, ImagePart
from tsllm.text.templates.jinja import literals_of
from tsllm.text.templates.normalization import normalize_messages, text_of, with_object_arguments
from tsllm.text.tokenizer.plain import unmarked
from tsllm.text.tokenizer.tokenizer import Tokenizer
from tsllm.utils.findings import Finding

UNKNOWN_DIALECT = "This model writes tool calls in a dialect that is not known."
NAME_THE_DIALECT = "If it is one of those in docs/agents.md, build with --set tool_call_parser=NAME."

# The probes have shown that such conversations lose nothing.
_PLAIN_ROLES = re.compile(r"(system )?user( assistant user)*")
_TOOL_DEFAULTS = {"description": "", "parameters": {"type": "object", "properties": {}}}


class ChatPrompt(NamedTuple):
    text: str  # with its special tokens, and with marks where users spell one: encode it without adding any
    is_thinking: bool  # it ends inside the model's thinking
    may_think: bool  # the model may open its thinking next
    images: tuple[ImagePart, ...] = ()  # in the order of their markers in the text
    starts_reply: bool = True  # false if the model continues the last message


class ChatFormat:
    """Creating one renders a few dozen probes. Safe to share between threads."""

    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer, tool_call_parser: str = "auto") -> None:
        prober = Prober(template)
        self.template = template
        self.capabilities = prober.capabilities
        self.switches = EffortSwitches(prober)
        shipped = tokenizer.config.get("response_template")
        self.dialect = find_dialect(prober, tokenizer.added_ids, tool_call_parser, shipped)
        self._tokenizer = tokenizer
        self._markers = find_markers(template, prober, self.dialect, tokenizer)
        self._image_markup: ImageMarkup | None = None
        self.guard = Guard(self._markers, literals_of(*template.sources), tokenizer)

    @property
    def image_markup(self) -> ImageMarkup | None:
        """How images appear in the prompt. The loader sets it for a vision-language model."""
        return self._image_markup

    @image_markup.setter
    def image_markup(self, markup: ImageMarkup) -> None:
        self._image_markup = markup
        markers = self._markers.with_more(markup.reserved, self._tokenizer)
        self.guard = Guard(markers, literals_of(*self.template.sources), self._tokenizer)

    @classmethod
    def load(cls, folder: Path, tokenizer: Tokenizer, settings: Settings) -> "ChatFormat":
        return cls(ChatTemplate(folder, tokenizer, settings.chat_template), tokenizer, settings.tool_call_parser)

    def findings(self) -> Iterator[Finding]:
        if self.template.source() is None:
            return
        fix = "Give another with --set chat_template=FILE."
        if self._drops_text():
            level: Literal["warning", "error"] = "warning" if self.template.is_the_models else "error"
            yield Finding(
                "chat", level, "The chat template leaves out the user's text, so chats cannot be served.", fix
            )
        elif not self.capabilities.history:
            message = "The chat template does not take every plain conversation whole. Those will be refused."
            yield Finding("chat", "warning", message, fix)
        if self.dialect.name is None:
            message = f'{UNKNOWN_DIALECT} Requests with tools and tool_choice "auto" will be refused.'
            yield Finding("chat", "warning", message, NAME_THE_DIALECT)
        else:
            yield Finding("chat", "ok", f"Tool calls are read in the dialect {self.dialect.name}.")

    def _drops_text(self) -> bool:
        """Whether the template silently drops a user's text. One that raises instead may only need its variables."""
        question, _ = normalize_messages(
            [{"role": "user", "content": sentinel(0)}], [], self.capabilities, CALLS["hermes"]
        )
        try:
            return not sentinels_in(self.template.render(question))
        except RequestError:
            return False

    def prompt(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] = (),
        *,
        effort: Effort | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        variables: Mapping[str, Any] | None = None,
        images: Sequence[ImagePart] = (),
    ) -> ChatPrompt:
        """`variables` go to the template, and win over those that `effort` sets. `images` have placeholders."""
        if continue_final_message and add_generation_prompt:
            raise RequestError("continue_final_message and add_generation_prompt exclude each other.")
        messages, given = list(map(_with_object_arguments, messages)), dict(variables or {})
        try:
            if is_marked := self.guard.is_needed(messages, tools, given):
                messages = list(map(self.guard.message, messages))
                tools = self.guard.marked(tools)
                given = {name: self.guard.marked(value) for name, value in given.items()}
        except RecursionError:
            raise RequestError("The messages, tools or template variables are nested too deeply.", "messages") from None
        text, order = self._render(
            messages,
            list(tools),
            len(images),
            is_marked=is_marked,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            variables=(self.switches.variables(effort) if effort else {}) | given,
        )
        continued = text_of(messages[-1]) if continue_final_message else None
        prompt = self._with_thinking(text, effort, continued, add_generation_prompt=add_generation_prompt)
        return prompt._replace(images=tuple(images[number] for number in order), starts_reply=not continued)

    def question(self, content: str) -> str:
        """The prompt for one user message that the operator wrote.

        Only the fields that `guard` has marked are untrusted.
        """
        return self._render([{"role": "user", "content": content}], [], 0, is_marked=True)[0]

    def _with_thinking(
        self, text: str, effort: Effort | None, continued: str | None, *, add_generation_prompt: bool
    ) -> ChatPrompt:
        thinking = self.dialect.thinking
        opener, end = thinking.open.strip(), text[-200:].rstrip()
        is_thinking = end.endswith(opener)
        if continued is not None:
            is_open = continued.rfind(opener) > continued.rfind(thinking.close)
            return ChatPrompt(text, is_thinking or is_open, may_think=False)
        is_past = end.endswith((thinking.close, thinking.answer or thinking.close))
        may_think = self.dialect.thinks and not is_thinking and not is_past
        if effort != "none":
            return ChatPrompt(text, is_thinking, may_think)
        # With no switch to turn it off, the thinking is closed before it begins.
        is_left_open = is_thinking or (may_think and self.dialect.template_thinks)
        if is_left_open and add_generation_prompt and not self.switches.can_turn_off:
            text += thinking.open * may_think + thinking.close + thinking.after
            is_thinking = False
        return ChatPrompt(text, is_thinking, may_think=False)

    def _render(
        self, messages: list[Message], tools: list[Tool], num_images: int, *, is_marked: bool, **options: Any
    ) -> tuple[str, list[int]]:
        """Render the prompt.

        If the template rejects or drops something that no probe tested, retry with simpler forms.
        """
        syntax = self.dialect.calls or CALLS["hermes"]

        def render(
            conversation: list[Message], offered: list[Tool], capabilities: TemplateCapabilities
        ) -> tuple[str, list[int]]:
            normalized, shown = normalize_messages(conversation, offered, capabilities, syntax)
            order: list[int] = []
            if num_images and self.image_markup:
                normalized, order = self.image_markup.shown(normalized, num_images)
            return self.template.render(normalized, tools=shown or None, **options), order

        roles = " ".join(str(message.get("role")) for message in messages)
        is_plain = _PLAIN_ROLES.fullmatch(roles) and not (tools or any(m.get("tool_calls") for m in messages))
        shadow = (
            None
            if is_plain and self.capabilities.history
            else _shadow(messages, keeps_texts=not self.capabilities.history)
        )
        failures = []
        for offered, capabilities in _attempts(tools, self.capabilities):
            try:
                text, order = render(messages, offered, capabilities)
                text = self.guard.resolve(text, is_marked=is_marked)
                if shadow:
                    _check_whole(shadow, render(shadow, offered, capabilities)[0], tools, unmarked(text))
                return text, order
            except RequestError as error:
                failures.append(error)
        raise failures[0]


def _attempts(
    tools: list[Tool], capabilities: TemplateCapabilities
) -> Iterator[tuple[list[Tool], TemplateCapabilities]]:
    yield tools, capabilities
    completed = [
        tool | {"function": _TOOL_DEFAULTS | tool["function"]} if "function" in tool else tool for tool in tools
    ]
    if completed != tools:
        yield completed, capabilities
    plain = replace(capabilities, arguments=None, results=False, late_system=False, any_order=False, developer=False)
    if tools:
        yield tools, replace(capabilities, tools=None)
        yield completed, plain
    yield tools, replace(plain, tools=None)
    yield tools, replace(plain, tools=None, system=False)


def _shadow(messages: list[Message], *, keeps_texts: bool) -> list[Message]:
    """The same conversation with a sentinel for each text, which can be found however a template quotes or trims.

    With `keeps_texts` the sentinel follows the text, for a template that takes only some forms, as a translator's does.
    """
    sentinels = map(sentinel, itertools.count())

    def followed(content: Any) -> Any:
        if isinstance(content, list):
            return [part | {"text": followed(part["text"])} if part.get("text") else part for part in content]
        return without_sentinels(str(content)) + next(sentinels)

    shadow = []
    for message in messages:
        copy = {key: "x" if key in ("name", "reasoning_content") else value for key, value in message.items()}
        if text_of(message).strip():
            copy["content"] = followed(message["content"]) if keeps_texts else next(sentinels)
        elif not (keeps_texts and message.get("content")):
            copy["content"] = ""
        if calls := message.get("tool_calls"):
            copy["tool_calls"] = [
                call | {"function": call["function"] | {"arguments": {"word": next(sentinels)}}} for call in calls
            ]
        shadow.append(copy)
    return shadow


def _check_whole(shadow: list[Message], shadow_text: str, tools: list[Tool], text: str) -> None:
    found = sentinels_in(shadow_text)
    for index, message in enumerate(shadow):
        arguments = [call["function"]["arguments"] for call in message.get("tool_calls") or ()]
        if not sentinels_in([message["content"], arguments]) <= found:
            raise RequestError(f"The chat template would leave messages.{index} out of the prompt.", "messages")
    if any(unmarked(str(tool.get("function", tool).get("name"))) not in text for tool in tools):
        raise RequestError("The chat template would leave tools out of the prompt.", "tools")


def _with_object_arguments(message: Message) -> Message:
    calls = message.get("tool_calls")
    return message | {"tool_calls": list(map(with_object_arguments, calls))} if calls else message
