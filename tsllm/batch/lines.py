"""The lines of OpenAI's batch files: a request is read from one, and a result is written as one."""

import contextlib
import json
import re
from typing import Any, NamedTuple

from tsllm.errors import RequestError, shown
from tsllm.protocols.http.body import MAX_IMAGE_BODY_BYTES, check_json_size
from tsllm.protocols.http.errors import reason_of
from tsllm.protocols.http.fields import Json
from tsllm.protocols.http.reply import to_json
from tsllm.protocols.routes import ROUTES, error_form, route_name

MAX_LINE_BYTES = MAX_IMAGE_BODY_BYTES
ID_PREFIX = "batch_req_"

CustomId = str | int

_CUSTOM_ID = re.compile(rb'"custom_id"\s*:\s*("(?:[^"\\]|\\.){1,1024}")')
_EXAMPLE = '{"custom_id": "1", "method": "POST", "url": "/v1/chat/completions", "body": {...}}'


class Line(NamedTuple):
    id: str  # of its result
    number: int | None  # in its file, if it has one
    data: bytes


class Request(NamedTuple):
    custom_id: CustomId
    route: str
    body: Json


class Result(NamedTuple):
    id: str
    data: bytes  # one line of JSON, without its line end
    failed: bool
    prompt_tokens: int = 0
    output_tokens: int = 0


class BadLineError(RequestError):
    """A line that is no request, so that no route has answered it."""

    def __init__(self, message: str, code: str, custom_id: CustomId | None, param: str | None = None) -> None:
        super().__init__(message, param, code=code)
        self.custom_id = custom_id


def read_request(data: bytes) -> Request:
    """Raises BadLineError. The body is left for its route to check."""
    value = _read_object(data)
    custom_id, method, url, body = (value.get(key) for key in ("custom_id", "method", "url", "body"))
    if type(custom_id) not in (str, int) or custom_id == "":
        message = f"custom_id must be a text that no other line has, not {shown(custom_id)}. A line is {_EXAMPLE}."
        raise BadLineError(message, "invalid_custom_id", None, "custom_id")
    assert isinstance(custom_id, CustomId)
    if method is not None and str(method).upper() != "POST":
        raise BadLineError(f"method must be POST, not {shown(method)}.", "invalid_method", custom_id, "method")
    route = route_name(url) if isinstance(url, str) else ""
    if route not in ROUTES or ROUTES[route].method != "POST":
        urls = ", ".join(f"/{name}" for name, each in ROUTES.items() if each.method == "POST" and name[:3] == "v1/")
        raise BadLineError(f"url must be one of {urls}, not {shown(url)}.", "invalid_url", custom_id, "url")
    if not isinstance(body, dict):
        raise BadLineError(f"body must be a JSON object, not {shown(body)}.", "invalid_body", custom_id, "body")
    return Request(custom_id, route, body)


def _read_object(data: bytes) -> Json:
    code = "invalid_json_line"
    try:
        if len(data) > MAX_LINE_BYTES:
            raise RequestError(f"The line is over the limit of {MAX_LINE_BYTES} bytes.")
        check_json_size(text := data.decode())
        if isinstance(value := json.loads(text), dict):
            return value
        message = f"A line must be one JSON object such as {_EXAMPLE}, not {shown(value)}."
    except RequestError as error:
        message, code = str(error), "line_too_large"
    except UnicodeDecodeError as error:
        message = f"The line is not UTF-8 text at byte {error.start + 1}. Save the file as UTF-8."
    except json.JSONDecodeError as error:
        message = f"The line is not one JSON object: {error.msg.removesuffix(' at')} at column {error.colno}."
    except (ValueError, RecursionError):
        message = "The line's JSON is nested too deeply, or has a number with too many digits."
    raise BadLineError(message, code, _legible_id(data))


def _legible_id(data: bytes) -> str | None:
    """The custom_id of a line that is not JSON, such as one that was cut short."""
    if match := _CUSTOM_ID.search(data):
        with contextlib.suppress(ValueError):
            return str(json.loads(match[1].decode()))
    return None


def success(line: Line, request: Request, body: bytes, prompt_tokens: int, output_tokens: int) -> Result:
    data = _result(line, request.custom_id, _response(line, 200, body), None)
    return Result(line.id, data, False, prompt_tokens, output_tokens)


def refusal(line: Line, request: Request, error: RequestError) -> Result:
    """Its response is the server's reply to the same request."""
    response = _response(line, error.status, to_json(error_form(request.route).body(error)))
    return Result(line.id, _result(line, request.custom_id, response, error), True)


def bad_line(line: Line, error: BadLineError) -> Result:
    return Result(line.id, _result(line, error.custom_id, b"null", error), True)


def _response(line: Line, status: int, body: bytes) -> bytes:
    request_id = to_json(line.id.removeprefix("batch_"))
    return b'{"status_code":%d,"request_id":%s,"body":%s}' % (status, request_id, body)


def _result(line: Line, custom_id: CustomId | None, response: bytes, error: RequestError | None) -> bytes:
    """The id comes first, so that even the start of a line shows which job wrote it."""
    details: Any = error and {"code": reason_of(error), "message": str(error), "param": error.param}
    details = details and details | {"line": line.number}
    # Escaped to ASCII, which keeps apart two ids that differ in half of a surrogate pair.
    parts = to_json(line.id), json.dumps(custom_id).encode(), response, to_json(details)
    data = b'{"id":%s,"custom_id":%s,"response":%s,"error":%s}' % parts
    for character in () if data.isascii() else "\x85\u2028\u2029":  # at which str.splitlines would cut the line
        data = data.replace(character.encode(), b"\\u%04x" % ord(character))
    return data
