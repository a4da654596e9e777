"""The bytes behind an image's URL. Only data URLs are read, unless the operator has listed hosts."""

import base64
import contextlib
import http.client
import socket
import string
import threading
import urllib.error
import urllib.request
from collections.abc import Collection
from typing import IO, Any
from urllib.parse import unquote, urlsplit

from tsllm.errors import RequestError, shown
from tsllm.work.cancellation import Stage, check_cancelled, when_cancelled

MAX_IMAGE_BYTES = 128 << 20  # a phone's JPEG of 200 million pixels has up to about 80 MB
FETCH_SECONDS = 30
SILENT_SECONDS = 10
_PIECE_CHARACTERS = 1 << 20
_NOT_BASE64 = bytes(set(range(256)) - set(f"{string.ascii_letters}{string.digits}+/-_".encode()))
_PORTS = {"http": 80, "https": 443}


def read_url(url: str, hosts: Collection[str], file: IO[bytes]) -> None:
    """Write the URL's bytes to `file`. Errors have no subject; the caller puts "The image in ..." in front."""
    if url[:5].lower() == "data:":
        _decode(url, file)
        return
    _check_host(url, hosts)
    try:
        with Stage("fetch"):
            _fetch(url, hosts, file)
    except RequestError:
        raise
    except (OSError, http.client.HTTPException, ValueError) as error:
        reason = f"status {error.code}" if isinstance(error, urllib.error.HTTPError) else type(error).__name__
        raise RequestError(f"could not be fetched from {shown(url)}: {reason}.") from None


def check_size(size: int) -> None:
    if size > MAX_IMAGE_BYTES:
        raise RequestError(f"is over the limit of {MAX_IMAGE_BYTES >> 20} MiB.", status=413)


def _decode(url: str, file: IO[bytes]) -> None:
    """In pieces, since a photo's text is large. The media type is not looked at: clients call every file a JPEG."""
    url = unquote(url) if "%" in url else url
    start, left = url.find(",") + 1, b""
    check_size((len(url) - start) // 4 * 3 - 2)
    if not (url[:start].lower().endswith(";base64,") and url.isascii()):
        raise RequestError("is not a data URL of the form data:image/png;base64,...")
    for at in range(start, len(url), _PIECE_CHARACTERS):
        check_cancelled()
        text = left + url[at : at + _PIECE_CHARACTERS].encode().translate(None, _NOT_BASE64)
        whole = len(text) // 4 * 4
        file.write(base64.urlsafe_b64decode(text[:whole]))
        left = text[whole:]
    if len(left) > 1:
        file.write(base64.urlsafe_b64decode(left + b"=="))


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


def _fetch(url: str, hosts: Collection[str], file: IO[bytes]) -> None:
    class Redirects(urllib.request.HTTPRedirectHandler):
        def redirect_request(self, request: Any, body: Any, code: int, message: str, headers: Any, new_url: str) -> Any:
            body.close()  # or it would be read whole, whatever its size
            _check_host(new_url, hosts)
            return super().redirect_request(request, body, code, message, headers, new_url)

    connections, request = _Connections(), urllib.request.Request(url, headers={"User-Agent": "tsllm"})
    (deadline := threading.Timer(FETCH_SECONDS, connections.cut)).start()
    try:
        with (
            when_cancelled(connections.cut),
            urllib.request.build_opener(Redirects, connections).open(request, timeout=SILENT_SECONDS) as response,
        ):
            check_size(response.length or 0)
            while chunk := response.read1(1 << 16):
                check_size(file.tell() + len(chunk))
                file.write(chunk)
            if response.length:  # part of a file would pass for a picture
                raise http.client.IncompleteRead(b"")
    finally:
        deadline.cancel()
        check_cancelled()
        if connections.is_cut:
            raise RequestError(f"could not be fetched from {shown(url)} within {FETCH_SECONDS} s.")


class _Connections(urllib.request.HTTPHandler, urllib.request.HTTPSHandler):
    """Opens connections that another thread can cut, however slowly their host answers."""

    def __init__(self) -> None:
        super().__init__()
        self.is_cut = False
        self._sockets: list[socket.socket] = []

    def cut(self) -> None:
        self.is_cut = True
        for each in self._sockets:
            with contextlib.suppress(OSError):
                socket.socket.shutdown(each, socket.SHUT_RDWR)  # under TLS too

    def do_open(self, http_class: Any, req: urllib.request.Request, **options: Any) -> http.client.HTTPResponse:
        def connected(*arguments: Any, **more: Any) -> Any:
            connection = http_class(*arguments, **more)

            def connect() -> None:
                http_class.connect(connection)
                self._sockets.append(connection.sock)
                if self.is_cut:
                    self.cut()

            connection.connect = connect
            return connection

        return super().do_open(connected, req, **options)
