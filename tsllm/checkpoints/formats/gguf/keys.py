"""A section of a GGUF file's metadata. Each of its keys must be read, or be known to be harmless."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from tsllm.errors import ModelError, shown


class MetadataKeys(Mapping[str, Any]):
    """The keys that start with `prefix`, without it. It remembers which have been read."""

    def __init__(self, metadata: Mapping[str, Any], prefix: str) -> None:
        self.prefix = prefix
        self._values = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
        self._unread = dict.fromkeys(self._values)

    def __getitem__(self, key: str) -> Any:
        self._unread.pop(key, None)
        return self._values[key]

    def __contains__(self, key: object) -> bool:
        return key in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def is_unread(self, key: str) -> bool:
        """Whether the file has the key, and nothing has asked for it."""
        return key in self._unread

    def require(self, key: str, *values: Any) -> None:
        """If the file has the key, it must have one of these values."""
        if key in self and self[key] not in values:
            raise self.refusal(key)

    def refusal(self, key: str, reason: str = "which tsllm does not implement for this architecture") -> ModelError:
        return ModelError(f"The GGUF file's {shown(self.prefix + key)} is {shown(self[key])}, {reason}.")

    def check_unread(self, harmless: re.Pattern[str]) -> None:
        """A value of zero or false turns off what its key is about. llama.cpp saves a model with many such."""
        for key in list(self._unread):
            value = self._values[key]
            if any(value if isinstance(value, list) else [value]) and not harmless.fullmatch(key):
                raise self.refusal(
                    key,
                    "and tsllm does not apply that key to this model. If you know it to be harmless, make a copy "
                    "without it: gguf-new-metadata --remove-metadata KEY FILE COPY",
                )
