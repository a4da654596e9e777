"""Text files as people save them."""

import json
from pathlib import Path
from typing import Any

from tsllm.errors import ModelError, TsllmError

MAX_TEXT_FILE_BYTES = 256 << 20


def read_bytes(path: Path, error_type: type[TsllmError] = ModelError) -> bytes:
    try:
        if path.stat().st_size > MAX_TEXT_FILE_BYTES:
            raise error_type(f"{path} is larger than the {MAX_TEXT_FILE_BYTES >> 20} MiB that a text file may be.")
        return path.read_bytes()
    except OSError as error:
        raise error_type(f"Cannot read {path}: {error.strerror}.") from None


def read_text(path: Path, error_type: type[TsllmError] = ModelError) -> str:
    data = read_bytes(path, error_type)
    try:
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n")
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
