"""Messages to a prompt, by the model's Jinja template or the `chat_template` setting."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tsllm.errors import RequestError, SettingsError, shown
from tsllm.files import read_json, read_text
from tsllm.text.tokenizer import Tokenizer

Message = dict[str, Any]


def template_source(setting: str) -> str:
    """The setting is a template, or the path of a file that holds one."""
    if "{{" in setting or "{%" in setting:
        return setting
    if len(setting) > 1024 or not Path(setting).expanduser().is_file():
        raise SettingsError(f"chat_template is neither a Jinja template nor a file: {shown(setting)}.")
    return read_text(Path(setting).expanduser(), SettingsError)


class ChatTemplate:
    def __init__(self, folder: Path, tokenizer: Tokenizer, setting: str | None = None) -> None:
        self._named_tokens = tokenizer.named_tokens
        self._sources = {"default": template_source(setting)} if setting else _model_templates(folder, tokenizer)
        if setting:
            _check_syntax(self._sources["default"])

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
        from transformers.utils.chat_template_utils import render_jinja_template

        options: dict[str, Any] = {**self._named_tokens, **(variables or {})}
        try:
            rendered, _ = render_jinja_template(
                [list(messages)],
                tools=tools,
                chat_template=source,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                **options,
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise RequestError(f"The chat template refused these messages: {str(error)[:500]}", "messages") from None
        return str(rendered[0])


def _model_templates(folder: Path, tokenizer: Tokenizer) -> dict[str, str]:
    stored = tokenizer.config.get("chat_template")
    stored = stored or read_json(folder / "chat_template.json", optional=True).get("chat_template") or []
    sources = {"default": stored} if isinstance(stored, str) else {entry["name"]: entry["template"] for entry in stored}
    files = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    files["default"] = folder / "chat_template.jinja"
    return sources | {name: read_text(path) for name, path in files.items() if path.exists()}


def _check_syntax(source: str) -> None:
    from jinja2 import TemplateSyntaxError
    from transformers.utils.chat_template_utils import render_jinja_template

    try:
        render_jinja_template([], chat_template=source)  # compiles it, and has nothing to render
    except TemplateSyntaxError as error:
        raise SettingsError(f"chat_template, line {error.lineno}: {error.message}") from None
