"""A settings file as people save one: it gives what they meant, or an error with the line."""

import re
from pathlib import Path
from typing import Any

from tsllm.errors import SettingsError, shown
from tsllm.settings import Settings
from tsllm.utils.files import read_text

MAX_SETTINGS_CHARACTERS = 1 << 20


def read_settings_file(path: Path) -> dict[str, Any]:
    import yaml

    lines: dict[str, int] = {}

    class Loader(yaml.SafeLoader):
        """Leaves yes, no, on and off as words: they are labels as often as they are flags."""

        def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
            seen = set()
            for key, _ in node.value:
                if str(key.value) in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value} is set twice", problem_mark=key.start_mark)
                seen.add(str(key.value))
                lines.setdefault(str(key.value), key.start_mark.line + 1)
            return super().construct_mapping(node, deep)

    def boolean(loader: yaml.SafeLoader, node: yaml.ScalarNode) -> bool | str:
        return {"true": True, "false": False}.get(node.value.lower(), str(node.value))

    Loader.add_constructor("tag:yaml.org,2002:bool", boolean)
    text = read_text(path, SettingsError)
    if len(text) > MAX_SETTINGS_CHARACTERS:
        raise SettingsError(f"{path} has {len(text)} characters, and the limit is {MAX_SETTINGS_CHARACTERS}.")
    try:
        values = yaml.load(re.sub(r"(?m)^(\w+:)[\t\xa0]+", r"\1 ", text), Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = "YAML does not allow a tab here; use spaces" if "'\\t'" in str(error.problem) else error.problem
        quoted = (
            f" The line is {shown([*text.splitlines(), ''][error.problem_mark.line])}." if error.problem_mark else ""
        )
        raise SettingsError(f"{path}{line}: {problem}.{quoted}") from None
    except yaml.reader.ReaderError as error:
        number = text.count("\n", 0, error.position) + 1
        raise SettingsError(f"{path}, line {number}, has a control character. Save it as UTF-8 text.") from None
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise SettingsError(f"{path} is not YAML: {error}") from None
    if not isinstance(values, dict | None):
        raise SettingsError(f"{path} must have lines of the form `key: value`, not {shown(values)}.")
    for key, value in (values or {}).items():
        try:
            Settings.parse({key: value})
        except SettingsError as error:
            raise SettingsError(f"{path}, line {lines.get(str(key), 1)}: {error}") from None
    return values or {}
