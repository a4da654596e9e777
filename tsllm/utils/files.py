"""Files as people save them, and as they change them while we read."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tsllm.errors import ModelError, TsllmError

MAX_TEXT_FILE_BYTES = 256 << 20


class Stamp(NamedTuple):
    """What changes when a file is written. Inodes are left out: those of mounted buckets change by themselves."""

    size: int
    mtime_ns: int

    @classmethod
    def of(cls, path: Path) -> "Stamp":
        found = path.stat()
        return cls(found.st_size, found.st_mtime_ns)

    def check(self, path: Path) -> None:
        """After a read, which would otherwise give parts of two files."""
        if Stamp.of(path) != self:
            raise ModelError(f"{path} changed while it was being read. Try again once it is whole.")


def files_under(folder: Path, _above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """All that is not a folder, but for Python's caches. Unlike rglob, it follows links and hides no error."""
    if (real := folder.resolve()) in _above:
        raise ModelError(f"{folder} is a link to a folder that holds it.")
    for path in sorted(folder.iterdir()):
        if not path.is_dir():
            yield path
        elif path.name != "__pycache__":
            yield from files_under(path, (*_above, real))


def read_bytes(path: Path, error_type: type[TsllmError] = ModelError) -> bytes:
    try:
        if path.stat().st_size > MAX_TEXT_FILE_BYTES:
            raise error_type(f"{path} is larger than the {MAX_TEXT_FILE_BYTES >> 20} MiB that a text file may be.")
        return path.read_bytes()
    except OSError as error:
        raise error_type(f"Cannot read {path}: {error.strerror}.") from None


def text_encoding(data: bytes, declared: str | None = None) -> str:
    """The codec for some text: that of its byte-order mark, or the declared one, or the UTF that its start shows."""
    found = json.detect_encoding(data)
    return found if found in ("utf-8-sig", "utf-16", "utf-32") else declared or found


def read_text(path: Path, error_type: type[TsllmError] = ModelError) -> str:
    data = read_bytes(path, error_type)
    try:
        return data.decode(text_encoding(data)).replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise error_type(f"{path}, line {line}, is not UTF-8 text. Save the file as UTF-8.") from None


def read_json_value(path: Path) -> Any:
    try:
        return json.loads(read_bytes(path))
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ModelError(f"{path} is not valid JSON: {error}.") from None


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    if optional and not path.exists():
        return {}
    if not isinstance(value := read_json_value(path), dict):
        raise ModelError(f"{path} must hold a JSON object.")
    return value
