"""The bytes behind an image's URL. Only data URLs are read, unless the operator has listed hosts."""

import base64
import binascii
import http.client
import time
import urllib.error
import urllib.request
from collections.abc import Collection
from typing import Any
from urllib.parse import unquote, urlsplit

from tsllm.errors import RequestError, shown

MAX_IMAGE_BYTES = 20 << 20
FETCH_SECONDS = 10
_PORTS = {"http": 80, "https": 443}


def read_url(url: str, hosts: Collection[str]) -> bytes:
    """Messages continue a sentence that starts with the image's place in the request."""
    if url[:5].lower() == "data:":
        return _decoded(url)
    _check_host(url, hosts)
    try:
        return _fetched(url, hosts)
    except RequestError:
        raise
    except (OSError, http.client.HTTPException, ValueError) as error:
        reason = f"status {error.code}" if isinstance(error, urllib.error.HTTPError) else type(error).__name__
        raise RequestError(f"could not be fetched from {shown(url)}: {reason}.") from None


def check_size(size: int) -> None:
    if size > MAX_IMAGE_BYTES:
        raise RequestError(f"is over the limit of {MAX_IMAGE_BYTES >> 20} MiB.", status=413)


def _decoded(url: str) -> bytes:
    """The media type is not looked at, since clients call every file a JPEG."""
    header, _, data = url.partition(",")
    check_size(len(data) // 4 * 3 - 2)
    try:
        if header.lower().endswith(";base64"):
            return base64.b64decode(unquote(data) + "==", "-_")
    except (binascii.Error, ValueError):
        pass
    raise RequestError("is not a data URL of the form data:image/png;base64,...")


def _check_host(url: str, hosts: Collection[str]) -> None:
    """A host that is listed without a port stands for the scheme's usual one."""
    try:
        parts = urlsplit(url)
        host, usual = parts.netloc.lower(), _PORTS[parts.scheme]
    except (ValueError, KeyError):
        raise RequestError(f"is {shown(url)}, which is neither a data URL nor one of http or https.") from None
    if not {host, host.removesuffix(f":{usual}"), f"{host}:{usual}"} & set(hosts):
        raise RequestError(
            f"is at {shown(host)}, which is not in this server's allowed_media_domains. Send it as a data URL.",
            code="image_url_not_allowed",
        )


def _fetched(url: str, hosts: Collection[str]) -> bytes:
    deadline = time.monotonic() + FETCH_SECONDS

    def check_time() -> None:
        if time.monotonic() > deadline:
            raise TimeoutError

    class Redirects(urllib.request.HTTPRedirectHandler):
        def redirect_request(self, request: Any, body: Any, code: int, message: str, headers: Any, new_url: str) -> Any:
            body.close()  # or it would be read whole, whatever its size
            check_time()
            _check_host(new_url, hosts)
            return super().redirect_request(request, body, code, message, headers, new_url)

    request = urllib.request.Request(url, headers={"User-Agent": "tsllm"})
    with urllib.request.build_opener(Redirects).open(request, timeout=FETCH_SECONDS) as response:
        check_size(response.length or 0)
        data = bytearray()
        while chunk := response.read1(1 << 16):
            data += chunk
            check_size(len(data))
            check_time()
        return bytes(data)
