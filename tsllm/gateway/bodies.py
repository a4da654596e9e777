"""Reads requests' bodies. A client that sends slowly, or never finishes, takes nobody's place."""

import asyncio

from aiohttp import web

from tsllm.errors import RequestError
from tsllm.protocols.body import MAX_BODY_BYTES

BODY_SECONDS = 60
MAX_ARRIVING_BYTES = 128 << 20  # of all the bodies that are not whole yet
_ALWAYS_READ_BYTES = 1 << 16  # of each, so that large ones that stall cannot shut ordinary ones out


class BodyReader:
    def __init__(self) -> None:
        self.num_reading = 0
        self._arriving_bytes = 0

    async def read(self, request: web.Request) -> bytes:
        too_large = RequestError(f"The body is over the limit of {MAX_BODY_BYTES} bytes.", status=413)
        if (request.content_length or 0) > MAX_BODY_BYTES:
            raise too_large
        if request.headers.get("Content-Encoding", "identity").lower() != "identity":
            raise RequestError("A compressed body is not supported. Send it as it is.", status=415)
        body = bytearray()
        self.num_reading += 1
        try:
            async with asyncio.timeout(BODY_SECONDS):
                async for chunk in request.content.iter_any():
                    body += chunk
                    self._arriving_bytes += len(chunk)
                    if len(body) > MAX_BODY_BYTES:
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
