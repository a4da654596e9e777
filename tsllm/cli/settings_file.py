"""Reads the file of --config. It gives the settings, or an error that names the line."""

from pathlib import Path
from typing import Any

import yaml

from tsllm.archive import overrides
from tsllm.errors import SettingsError, about, shown
from tsllm.utils.files import read_text

MAX_SETTINGS_CHARACTERS = 1 << 20
_NO_BREAK_SPACE = "\xa0"


class _Loader(yaml.composer.Composer, yaml.CSafeLoader):
    """libyaml parses, since it takes tabs where YAML allows them. Python nests the values, so depth cannot crash it."""

    def __init__(self, text: str) -> None:
        yaml.CSafeLoader.__init__(self, text)
        yaml.composer.Composer.__init__(self)
        self.lines: dict[str, int] = {}  # where each key first stands

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if (name := str(key.value)) in seen:
                raise yaml.MarkedYAMLError(problem=f"{name} is set twice", problem_mark=key.start_mark)
            if f":{_NO_BREAK_SPACE}" in name:
                raise yaml.MarkedYAMLError(problem=f"{shown(name)} is read as one key", problem_mark=key.start_mark)
            seen.add(name)
            self.lines.setdefault(name, key.start_mark.line + 1)
        return super().construct_mapping(node, deep)

    def construct_flag(self, node: yaml.ScalarNode) -> bool | str:
        """Leaves yes, no, on and off as words: they are labels as often as they are flags."""
        return {"true": True, "false": False}.get(node.value.lower(), str(node.value))


_Loader.add_constructor("tag:yaml.org,2002:bool", _Loader.construct_flag)


def read_settings_file(path: Path) -> dict[str, Any]:
    text = read_text(path, SettingsError)
    if len(text) > MAX_SETTINGS_CHARACTERS:
        raise SettingsError(f"{path} has {len(text)} characters, and the limit is {MAX_SETTINGS_CHARACTERS}.")
    loader = _Loader(text)
    try:
        values = loader.get_single_data()
    except yaml.MarkedYAMLError as error:
        raise SettingsError(f"{path}{_located(error, text)}{_hint(text)}") from None
    except yaml.reader.ReaderError as error:
        number = text.encode().count(b"\n", 0, error.position) + 1
        raise SettingsError(f"{path}, line {number}, has a control character. Save it as UTF-8 text.") from None
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise SettingsError(f"{path} is not YAML: {error}") from None
    if not isinstance(values, dict | None):
        raise SettingsError(f"{path} must have lines of the form `key: value`, not {shown(values)}.{_hint(text)}")
    for key, value in (values or {}).items():
        with about(f"{path}, line {loader.lines.get(str(key), 1)}"):
            overrides.check(key, value)
    return values or {}


def _located(error: yaml.MarkedYAMLError, text: str) -> str:
    if not error.problem_mark:
        return f": {error.problem}."
    lines = text.split("\n")
    line = lines[min(error.problem_mark.line, len(lines) - 1)]
    problem = "YAML does not allow a tab here; use spaces" if line.lstrip(" ").startswith("\t") else error.problem
    return f", line {error.problem_mark.line + 1}: {problem}. The line is {shown(line)}."


def _hint(text: str) -> str:
    """Text that is copied from a web page often has no-break spaces, which look like any other."""
    if (at := text.find(_NO_BREAK_SPACE)) < 0:
        return ""
    number = text.count("\n", 0, at) + 1
    return f" Line {number} has a no-break space (U+00A0). Replace it with a plain space."
