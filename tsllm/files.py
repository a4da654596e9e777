"""Text files as people save them."""

import codecs
import json
from pathlib import Path
from typing import Any

from tsllm.errors import ModelError, TsllmError

MAX_TEXT_FILE_BYTES = 256 << 20

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def marked_encoding(data: bytes) -> str | None:
    """The encoding that a byte-order mark announces."""
    return next((encoding for mark, encoding in _MARKS if data.startswith(mark)), None)


def read_text(path: Path, error_type: type[TsllmError] = ModelError) -> str:
    try:
        if path.stat().st_size > MAX_TEXT_FILE_BYTES:
            raise error_type(f"{path} is larger than the {MAX_TEXT_FILE_BYTES >> 20} MiB that a text file may be.")
        data = path.read_bytes()
        return data.decode(marked_encoding(data) or "utf-8").replace("\r\n", "\n")
    except OSError as error:
        raise error_type(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise error_type(f"{path}, line {line}, is not UTF-8 text. Save the file as UTF-8.") from None


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    if optional and not path.exists():
        return {}
    try:
        value = json.loads(read_text(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise ModelError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise ModelError(f"{path} must hold a JSON object.")
    return value
