"""Chat templates in the forms that transformers saves: Jinja, or JSON with one template or several named ones."""

import json
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError

from tsllm.errors import ModelError, SettingsError, TsllmError, shown
from tsllm.text.templates.jinja import compile_template, literals_of
from tsllm.utils.files import read_json, read_text

_JSON_START = ('{"', '[{"', '"')


def template_source(setting: str) -> str:
    """The Jinja for the chat_template setting, which is a template in any form, or the path of a file with one."""
    if "{{" in setting or "{%" in setting:
        text, place = setting.removeprefix("\ufeff"), "chat_template"
    else:
        text, place = _read(setting), f"chat_template ({setting})"
    if not text.strip():
        raise SettingsError(f"{place} is empty.")
    sources = _in_json(text, place) or {"default": text}
    if "default" not in sources:
        raise SettingsError(f"{place} has the templates {', '.join(sources)}, and none is named default.")
    used = [sources[name] for name in ("tool_use", "default") if name in sources]
    for source in used:
        _check(source, place)
    if len(used) == 1:
        return used[0]
    # As one text, which is what an archive stores. Jinja drops a template's last line break, and the one after a tag.
    with_tools, default = (source.replace("\r\n", "\n").removesuffix("\n") for source in used)
    return f"{{% if tools %}}\n{with_tools}{{%+ else %}}\n{default}{{%+ endif %}}"


def model_templates(folder: Path, tokenizer_config: dict[str, Any]) -> dict[str, str]:
    """By name. A blank one is none."""
    stored = tokenizer_config.get("chat_template")
    stored = stored or read_json(folder / "chat_template.json", optional=True).get("chat_template") or []
    files = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    files["default"] = folder / "chat_template.jinja"
    sources = _by_name(stored, f"The chat_template in {folder}", ModelError)
    sources |= {name: read_text(path) for name, path in files.items() if path.exists()}
    return {name: source for name, source in sources.items() if source.strip()}


def with_processor_template(folder: Path, tokenizer_config: dict[str, Any]) -> dict[str, Any]:
    """A vision-language model's tokenizer may keep its language model's template, which knows no images.

    transformers' processor then uses chat_template.json. The tokenizer's own stays for requests with tools.
    """
    own = tokenizer_config.get("chat_template")
    processors = read_json(folder / "chat_template.json", optional=True).get("chat_template")
    if not (isinstance(own, str) and isinstance(processors, str)):
        return tokenizer_config
    if "image" in literals_of(own).words or "image" not in literals_of(processors).words:
        return tokenizer_config
    named = {"default": processors} | ({"tool_use": own} if "tools" in literals_of(own).words else {})
    return tokenizer_config | {"chat_template": [{"name": name, "template": text} for name, text in named.items()]}


def _read(setting: str) -> str:
    try:
        path = Path(setting).expanduser()
        is_file, is_folder = path.is_file(), path.is_dir()
    except (OSError, RuntimeError):  # too long for a path, or under the home of a user who does not exist
        is_file = is_folder = False
    if is_folder:
        raise SettingsError(
            f"chat_template is a folder: {shown(setting)}. Name the chat_template.jinja, chat_template.json or "
            "tokenizer_config.json in it."
        )
    if not is_file:
        raise SettingsError(f"chat_template is neither a Jinja template nor a file: {shown(setting)}.")
    return read_text(path, SettingsError)


def _in_json(text: str, place: str) -> dict[str, str] | None:
    """None if the text is not JSON."""
    start = "".join(text[:4096].split())
    if not start.startswith(_JSON_START):
        return None
    try:
        value = json.loads(text, strict=False)
    except (ValueError, RecursionError) as error:
        if '"chat_template"' in text or '"template"' in text:
            raise SettingsError(f"{place} is not valid JSON: {error}.") from None
        return None
    if isinstance(value, str) and "\\" not in text:  # Jinja between quotes, since JSON would have escaped something
        return None
    if isinstance(value, dict) and not value.keys() & {"default", "tool_use", "template"}:
        if not value.get("chat_template"):
            raise SettingsError(f'{place} is JSON with no "chat_template". Is there a chat_template.jinja beside it?')
        value = value["chat_template"]
    return _by_name([value] if isinstance(value, dict) and "template" in value else value, place, SettingsError)


def _by_name(stored: Any, place: str, error_type: type[TsllmError]) -> dict[str, str]:
    sources = {"default": stored} if isinstance(stored, str) else stored
    if isinstance(stored, list) and all(isinstance(entry, dict) for entry in stored):
        sources = {str(entry.get("name", "default")): entry.get("template") for entry in stored}
    if not (isinstance(sources, dict) and all(isinstance(source, str) for source in sources.values())):
        raise error_type(f'{place} must be a text, or a list of objects with "name" and "template".')
    return sources


def _check(source: str, place: str) -> None:
    try:
        compile_template(source)
    except TemplateSyntaxError as error:
        raise SettingsError(f"{place}, line {error.lineno}: {error.message}") from None
    if "messages" not in literals_of(source).words:
        raise SettingsError(
            f"{place} never reads `messages`, so no prompt would have the user's text: {shown(source)}. "
            "Give a Jinja chat template as transformers takes it, or the path of one."
        )
