"""What every request passes through: the key, draining, errors, and its one line in the log."""

import asyncio
import hmac
import time
from collections.abc import Callable, Collection

from aiohttp import web
from aiohttp.typedefs import Handler

from tsllm.errors import RequestError, shown
from tsllm.gateway.access_log import AccessLog
from tsllm.gateway.http.cors import Origins
from tsllm.gateway.http.errors import error_response
from tsllm.gateway.metrics import GatewayMetrics


class Middleware:
    def __init__(
        self,
        key: str | None,
        max_open: Callable[[], int],
        access_log: AccessLog,
        origins: Origins,
        metrics: GatewayMetrics,
    ) -> None:
        self.draining = False
        self.open: set[asyncio.Task[object]] = set()  # the requests that are being served
        self.open_paths: Collection[str] = ()  # which need no key, and are not logged
        self._key, self._max_open, self._access_log = key, max_open, access_log
        self._origins, self._metrics = origins, metrics

    @web.middleware
    async def middleware(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if self._origins.is_preflight(request):  # a browser sends it with no key
            return self._origins.preflight(request)
        if request.path in self.open_paths and request.method in ("GET", "HEAD"):
            return await _answer(request, handler)
        started, status = time.monotonic(), 499  # which is nginx's for a client that has left
        request["arrived"] = started
        task = asyncio.current_task()
        assert task
        try:
            try:
                self._admit(request)
            except RequestError as error:
                response: web.StreamResponse = error_response(request, error)
            else:
                self.open.add(task)
                response = await _answer(request, handler)
            status = response.status
            if self.draining:
                response.force_close()
            return response
        finally:
            self.open.discard(task)
            self._metrics.responses[request.get("model", ""), status] += 1
            self._access_log.request(request, status, time.monotonic() - started)

    def _admit(self, request: web.Request) -> None:
        if self._key:
            scheme, _, bearer = request.headers.get("Authorization", "").partition(" ")
            given = [bearer if scheme.lower() == "bearer" else "", request.headers.get("X-Api-Key", "")]
            if not any(hmac.compare_digest(key.strip().encode(errors="replace"), self._key.encode()) for key in given):
                message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY` or `x-api-key: KEY`."
                raise RequestError(message, status=401, code="invalid_api_key")
        elif self._origins.is_foreign(request):
            message = (
                "Pages from other sites may not call a server that has no API key, unless --allowed-origins has them."
            )
            raise RequestError(message, status=403)
        if self.draining:
            raise RequestError("The server is stopping.", status=503, code="not_ready")
        if len(self.open) >= self._max_open():
            raise RequestError(
                f"The server has {len(self.open)} requests open. Try again shortly.", status=429, code="overloaded"
            )


async def _answer(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except RequestError as error:
        return error_response(request, error)
    except web.HTTPMethodNotAllowed as error:
        allowed = ", ".join(sorted(error.allowed_methods))
        response = error_response(request, RequestError(f"{shown(request.path)} takes {allowed}.", status=405))
        response.headers["Allow"] = allowed
        return response
    except web.HTTPNotFound:
        return error_response(
            request, RequestError(f"There is no route {shown(request.path)}. Try /v1/chat/completions.", status=404)
        )
