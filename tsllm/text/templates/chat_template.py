"""Runs the model's Jinja chat template, or the one in the `chat_template` setting."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tsllm.errors import RequestError
from tsllm.text.templates.jinja import compile_template
from tsllm.text.templates.template_files import model_templates, template_source
from tsllm.text.tokenizer.plain import unmarked
from tsllm.text.tokenizer.tokenizer import Tokenizer

Message = dict[str, Any]

_CUT = "TSLLM_FINAL_MESSAGE_ENDS"
THINKING_KEYS = ("reasoning_content", "reasoning", "thinking")


class ChatTemplate:
    def __init__(self, folder: Path, tokenizer: Tokenizer, setting: str | None = None) -> None:
        self._named_tokens = tokenizer.named_tokens
        self._sources = {"default": template_source(setting)} if setting else model_templates(folder, tokenizer.config)
        self.is_the_models = not setting
        self.sources = tuple(self._sources.values())

    def source(self, *, tools: bool = False) -> str | None:
        return self._sources.get("tool_use" if tools and "tool_use" in self._sources else "default")

    def render(
        self,
        messages: Sequence[Message],
        *,
        tools: list[dict[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """The result has its special tokens: encode it without adding any."""
        source = self.source(tools=bool(tools))
        if source is None:
            raise RequestError(
                "This model has no chat template. Give it one with the chat_template setting "
                "(tsllm build --set chat_template=FILE), or send a prompt instead of messages.",
                "messages",
            )
        shown_messages = [_with_every_spelling(message) for message in messages]
        options = {"documents": None, **self._named_tokens, **(variables or {})}
        options |= {"messages": shown_messages, "tools": tools, "add_generation_prompt": add_generation_prompt}
        try:
            if continue_final_message:
                shown_messages[-1]["content"] = _with_cut(shown_messages[-1]["content"])
            text = compile_template(source).render(options)
        except Exception as error:  # a template is a program, and may raise anything
            reason = unmarked(str(error)[:500])
            raise RequestError(f"The chat template refused these messages: {reason}", "messages") from None
        if not continue_final_message:
            return text
        text, found, after = text.rpartition(_CUT)
        if not found:
            raise RequestError("The chat template leaves out the final message, so it cannot be continued.", "messages")
        return text if after.startswith(" ") else text.rstrip()  # a template that trims would have trimmed this too


def _with_cut(content: Any) -> Any:
    if isinstance(content, list):
        return [*content[:-1], content[-1] | {"text": _with_cut(content[-1]["text"])}]
    return f"{content}{_CUT} "


def _with_every_spelling(message: Message) -> Message:
    """Copy a message's thinking to each of THINKING_KEYS, since templates differ in which one they read."""
    thought = next((message[key] for key in THINKING_KEYS if isinstance(message.get(key), str)), None)
    return dict(message) if thought is None else dict.fromkeys(THINKING_KEYS, thought) | message
