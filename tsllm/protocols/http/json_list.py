"""Long JSON arrays, encoded as their items come: as objects they would take many times the memory."""

import json
import uuid
from collections.abc import Iterator
from typing import Any

from tsllm.protocols.http.reply import to_json


class JsonList:
    def __init__(self, items: list[Any] | None = None) -> None:
        self._pieces: list[bytearray] = []  # each is items with commas between them; all but the last may be shared
        self.extend(items or [])

    @property
    def nbytes(self) -> int:
        return sum(map(len, self._pieces))

    def extend(self, items: "list[Any] | JsonList") -> None:
        """Another JsonList is shared and not copied, so it must be complete."""
        if isinstance(items, JsonList):
            self._pieces += [*items._pieces, bytearray()]
        elif items:
            self._pieces = self._pieces or [bytearray()]
            self._pieces[-1] += b"," * bool(self._pieces[-1]) + to_json(items)[1:-1]

    def encoded(self) -> Iterator[bytes | bytearray]:
        yield b"["
        for index, piece in enumerate(filter(None, self._pieces)):
            yield from (b",", piece) if index else (piece,)
        yield b"]"


def encode_with_lists(value: object) -> Iterator[bytes | bytearray]:
    """The JSON of a value that may hold JsonLists, in pieces."""
    lists: list[JsonList] = []
    mark = uuid.uuid4().hex  # stands for each of them, and is in no user's text

    def stand_in(found: JsonList) -> str:
        lists.append(found)
        return mark

    text = json.dumps(value, default=stand_in, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    first, *others = text.encode(errors="replace").split(f'"{mark}"'.encode())
    yield first
    for found, after in zip(lists, others, strict=True):
        yield from found.encoded()
        yield after
