"""Request bodies as people send them."""

import codecs
import json
import math
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tsllm.errors import RequestError, shown
from tsllm.utils.files import text_encoding

MAX_BODY_BYTES = 6_553_500  # TorchServe's own default, which a config may raise
MAX_IMAGE_BODY_BYTES = 64 << 20  # of which all beyond MAX_BODY_BYTES must be images
MAX_DEPTH = 64
# A parsed value takes up to fifty times its bytes in the body, and a validated one more.
MAX_CONTAINERS = 1 << 16  # arrays and objects
MAX_STRINGS = 1 << 18  # with the keys
MAX_KEYS = 1 << 14  # of one object

_LEAST_IMAGE_BYTES = 1 << 12  # of a string that counts as one
_CHARSET = re.compile(r"""charset\s*=\s*["']?([\w.:-]{1,40})""", re.IGNORECASE)
_CHARSETS = re.compile(r"utf-(8|16|32).*|ascii|iso8859-\d+|cp\d+|gbk|gb\d+|big5|shift_jis|euc_(jp|kr)|koi8-.")
_STARTS_AS_JSON = re.compile(r'\s*\{\s*"(prompt|messages|instances|inputs|model|policy|content)"\s*:')


@dataclass(frozen=True)
class Call:
    """One request, as a transport delivers it."""

    fields: Mapping[str, Any]  # the body under "body" or "data": bytes, or already decoded
    route: str = ""  # what follows the model's name and version
    content_type: str = ""
    grpc: bool = False
    arrived: float = field(default_factory=time.monotonic)  # at the gateway, if there is one
    is_relayed: bool = False  # by a gateway
    model: str = ""  # the name that the gateway routed it by
    own_keys: tuple[str, ...] = ()  # further ones by which an untyped body is known as JSON


def read_body(call: Call) -> str | dict[str, Any]:
    """Plain text, or a JSON object. JSON is known by its content type, its route, or else its fields."""
    media_type = call.content_type.partition(";")[0].strip().lower()
    declared = media_type.endswith(("/json", "+json"))
    body = _payload(call, media_type)
    if isinstance(body, bytes | bytearray):
        body = _decode(bytes(body), call.content_type)
    elif isinstance(body, str) and not declared:
        # TorchServe has read text/* as UTF-8, whatever its charset.
        body = _decode(body.encode(errors="surrogatepass"), call.content_type)
    else:
        return _json_object(body)

    if not body:
        raise RequestError("The request's body is empty.")
    if declared or call.route:
        return _json_object(_parse(body))
    if not media_type.startswith("text/") and body.lstrip().startswith("{"):
        try:
            value = _parse(body)
        except RequestError:
            if _STARTS_AS_JSON.match(body):
                raise
        else:
            if value.keys() & {"prompt", "messages", "instances", "inputs", "content", *call.own_keys}:
                return _json_object(value)
    return body


def _payload(call: Call, media_type: str) -> Any:
    names = [name for name in ("body", "data") if name in call.fields]
    if media_type == "application/x-www-form-urlencoded" and not (len(names) == len(call.fields) == 1):
        raise RequestError(
            "The body was sent as a form, as `curl -d` does by default, and TorchServe delivers that empty, or "
            "altered at '&', '=', '+' and '%'. Add -H 'Content-Type: application/json', or text/plain.",
            status=415,
        )
    if not names and len(call.fields) > 1:
        raise RequestError(f"Send one field named data or body, not {shown(sorted(call.fields))}.")
    return call.fields[names[0]] if names else next(iter(call.fields.values()), b"")


def check_body_size(data: bytes, limit: int) -> None:
    """Without parsing it. An image is known as a long string of ASCII without spaces, which base64 is."""
    if len(data) > limit:
        raise RequestError(f"The body has {len(data)} bytes, and the limit is {limit}.", status=413)
    if len(data) > MAX_BODY_BYTES:
        strings = data.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"', 2 * MAX_STRINGS)[1:-1:2]
        images = (each for each in strings if len(each) > _LEAST_IMAGE_BYTES and each.isascii() and b" " not in each)
        if (rest := len(data) - sum(map(len, images))) > MAX_BODY_BYTES:
            raise RequestError(
                f"The body has {rest} bytes besides images, and the limit is {MAX_BODY_BYTES}.", status=413
            )


def _decode(data: bytes, content_type: str) -> str:
    check_body_size(data, MAX_IMAGE_BODY_BYTES)
    charset = _CHARSET.search(content_type)
    encoding = text_encoding(data, charset[1] if charset else "utf-8")
    try:
        if not _CHARSETS.fullmatch(codecs.lookup(encoding).name):
            raise LookupError(encoding)
        text = data.decode(encoding)
    except LookupError:
        raise RequestError(f"The charset {shown(encoding)} is not supported. Send UTF-8.", status=415) from None
    except UnicodeError as error:
        where = f" at byte {error.start}" if isinstance(error, UnicodeDecodeError) else ""
        raise RequestError(
            f"The body is not valid {encoding.upper()}{where}. Send UTF-8, or name the charset."
        ) from None
    if "\0" in text:
        raise RequestError("The body has NUL bytes, so it is binary, or UTF-16 with no byte-order mark. Send UTF-8.")
    return text


def check_json_size(text: str) -> None:
    """Refuse JSON with too many values, by counting marks and without parsing it."""
    if len(text) <= MAX_CONTAINERS:
        return
    text = text.replace("\\\\", "").replace('\\"', "")
    if text.count('"') > 2 * MAX_STRINGS:
        raise RequestError(f"The JSON body has over {MAX_STRINGS} strings and keys, which is the limit.", status=413)
    if text.count("[") + text.count("{") > MAX_CONTAINERS:
        outside = "".join(text.split('"')[::2])
        if outside.count("[") + outside.count("{") > MAX_CONTAINERS:
            start = outside[:MAX_CONTAINERS]
            if sum(map(start.count, "[{")) - sum(map(start.count, "]}")) > MAX_DEPTH:
                raise _too_deep()
            message = f"The JSON body has over {MAX_CONTAINERS} arrays and objects, which is the limit."
            raise RequestError(message, status=413)


def _parse(text: str) -> Any:
    check_json_size(text)
    try:
        return json.loads(text)
    except RecursionError:
        raise _too_deep() from None
    except ValueError as error:
        raise RequestError(f"The body is not valid JSON: {str(error)[:200]}.") from None


def _json_object(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise RequestError(f'The JSON body must be an object such as {{"prompt": "Hello"}}, not {shown(value)}.')
    _check(value, MAX_DEPTH)
    return value


def _check(value: Any, depth: int) -> None:
    """Refuse what Python's parser lets through but JSON or Unicode does not have."""
    if isinstance(value, str):
        if not value.isascii() and re.search("[\ud800-\udfff]", value):
            raise RequestError("A string in the body has half of a surrogate pair, which is not a character.")
    elif isinstance(value, float):
        if not math.isfinite(value):
            raise RequestError(f"The body has the number {value}, which JSON does not allow.")
    elif isinstance(value, dict | list):
        if depth == 0:
            raise _too_deep()
        if isinstance(value, dict) and len(value) > MAX_KEYS:
            raise RequestError(f"An object in the body has {len(value)} keys, and the limit is {MAX_KEYS}.", status=413)
        for item in (*value, *value.values()) if isinstance(value, dict) else value:
            if type(item) is not int:
                _check(item, depth - 1)


def _too_deep() -> RequestError:
    return RequestError(f"The JSON body is nested more than {MAX_DEPTH} levels deep.")
