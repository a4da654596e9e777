"""Tracks the keys of one of sentence-transformers' config files. Each must be read, or be ignored as harmless."""

from pathlib import Path
from typing import Any, TypeVar

from tsllm.errors import ModelError, shown
from tsllm.utils.files import read_json

Value = TypeVar("Value")

_KINDS = {bool: "true or false", int: "a whole number", str: "a text", dict: "an object"}


class ConfigKeys:
    """A key that is null is absent. Without `is_strict`, those that nothing reads are let through."""

    def __init__(self, values: dict[str, Any], place: str, *, is_strict: bool, prefix: str = "") -> None:
        self.unread = {key: value for key, value in values.items() if value is not None}
        self._place, self._is_strict, self._prefix = place, is_strict, prefix
        self._sections: list[ConfigKeys] = []

    @classmethod
    def of(cls, folder: Path, name: str, *, is_strict: bool, optional: bool = True) -> "ConfigKeys":
        return cls(read_json(folder / name, optional=optional), name, is_strict=is_strict)

    def take(self, key: str, kind: type[Value]) -> Value | None:
        value: Value | None = self.unread.pop(key, None)
        if value is not None and type(value) is not kind:
            raise self.error(key, value, f"not {_KINDS[kind]}")
        return value

    def length(self, key: str) -> int | None:
        """A number of tokens. Files say that there is no limit with a huge number, which may be a float, or with -1."""
        value = self.unread.pop(key, 0)
        if type(value) not in (int, float):
            raise self.error(key, value, "not a number of tokens")
        return int(value) if 1 < value < 1 << 32 else None

    def require(self, key: str, *allowed: Any) -> Any:
        """The key's value, which is the first of `allowed` if it is absent."""
        if (value := self.unread.pop(key, allowed[0])) not in allowed:
            wanted = " or ".join(shown(each) for each in allowed if each is not None)
            raise self.error(key, value, f"and tsllm runs only {wanted}" if wanted else "which tsllm does not run")
        return value

    def ignore(self, *keys: str) -> None:
        for key in keys:
            self.unread.pop(key, None)

    def section(self, key: str) -> "ConfigKeys":
        values = self.take(key, dict) or {}
        self._sections.append(
            ConfigKeys(values, self._place, is_strict=self._is_strict, prefix=f"{self._prefix}{key}.")
        )
        return self._sections[-1]

    def check_all_read(self) -> None:
        for key, value in self.unread.items() if self._is_strict else ():
            raise self.error(key, value, "a key that tsllm does not know. If it changes no result, remove it")
        for section in self._sections:
            section.check_all_read()

    def error(self, key: str, value: Any, reason: str) -> ModelError:
        return ModelError(f"In {self._place}, {self._prefix}{key[:80]} is {shown(value)}, {reason}.")
