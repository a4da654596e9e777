"""Decodes request bodies as TorchServe's worker would, but once for each request and within our limits.

Left to itself it parses any JSON, whatever that costs, and again in every call while the reply is deferred.
"""

import contextlib
import json
import os
from collections.abc import Container
from typing import Any

from ts.context import Context

from tsllm.errors import RequestError
from tsllm.protocols.http.body import check_json_size

Row = dict[str, Any]

_SWITCH = "TS_DECODE_INPUT_REQUEST"  # which the worker reads for each message


class RowDecoder:
    def __init__(self) -> None:
        self._is_wanted = os.environ.get(_SWITCH, "true") == "true"
        os.environ[_SWITCH] = "false"

    def decoded(self, data: list[Row], context: Context, known_ids: Container[str]) -> list[Row]:
        def fields(index: int, row: Row) -> Row:
            if context.request_ids[index] in known_ids:
                return {}
            headers = context.get_all_request_header(index)
            return {name: _decoded(value, headers.get(name)) for name, value in row.items()}

        return [row and fields(index, row) for index, row in enumerate(data)] if self._is_wanted else data


def _decoded(value: Any, header: Any) -> Any:
    """What cannot be decoded stays as it is, and its reader says why."""
    content_type = header.get("content-type", "") if isinstance(header, dict) else ""
    with contextlib.suppress(ValueError, RecursionError, RequestError):
        if isinstance(value, bytes | bytearray) and content_type == "application/json":
            check_json_size(text := value.decode())
            return json.loads(text)
        if isinstance(value, bytes | bytearray) and content_type.startswith("text"):
            return value.decode()
    return value
