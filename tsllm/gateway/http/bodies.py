"""Reads requests' bodies. A client that sends slowly, or never finishes, takes nobody's place."""

import asyncio
import contextlib
from collections.abc import Iterator

from aiohttp import web

from tsllm.errors import RequestError
from tsllm.protocols.http.body import MAX_BODY_BYTES

BODY_SECONDS = 60
MAX_ARRIVING_BYTES = 128 << 20  # of all the bodies that are not whole yet
MAX_HELD_BYTES = 256 << 20  # of all the bodies over MAX_BODY_BYTES, each of which the JVM and a worker hold too
_ALWAYS_READ_BYTES = 1 << 16  # of each, so that large ones that stall cannot shut ordinary ones out


class BodyReader:
    def __init__(self) -> None:
        self.num_reading = 0
        self._arriving_bytes = self._held_bytes = 0

    @contextlib.contextmanager
    def holding(self, body: bytes) -> Iterator[None]:
        """For as long as its request waits and runs."""
        size = len(body) if len(body) > MAX_BODY_BYTES else 0
        if self._held_bytes + size > MAX_HELD_BYTES:
            message = "Too many requests with large bodies are open at once. Try again shortly."
            raise RequestError(message, status=429, code="overloaded")
        self._held_bytes += size
        try:
            yield
        finally:
            self._held_bytes -= size

    async def read(self, request: web.Request, limit: int, *, may_be_compressed: bool = False) -> bytes:
        """A compressed body stays as it is, so only a handler that unpacks it can take one."""
        too_large = RequestError(f"The body is over the limit of {limit} bytes.", status=413)
        if (request.content_length or 0) > limit:
            raise too_large
        if not may_be_compressed and request.headers.get("Content-Encoding", "identity").lower() != "identity":
            raise RequestError("A compressed body is not supported. Send it as it is.", status=415)
        body = bytearray()
        self.num_reading += 1
        try:
            async with asyncio.timeout(BODY_SECONDS):
                async for chunk in request.content.iter_any():
                    body += chunk
                    self._arriving_bytes += len(chunk)
                    if len(body) > limit:
                        raise too_large
                    if len(body) > _ALWAYS_READ_BYTES and self._arriving_bytes > MAX_ARRIVING_BYTES:
                        message = "Too many large bodies are arriving at once. Try again shortly."
                        raise RequestError(message, status=429, code="overloaded")
        except TimeoutError:
            raise RequestError(f"The body did not arrive within {BODY_SECONDS} s.", status=408) from None
        finally:
            self.num_reading -= 1
            self._arriving_bytes -= len(body)
        return bytes(body)
