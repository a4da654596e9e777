"""What every request passes through: its key, draining, errors, and its record for the log, metrics and traces."""

import asyncio
import time
import uuid
from collections.abc import Callable
from typing import Any, Literal, TypeVar

from aiohttp import web
from aiohttp.typedefs import Handler

from tsllm.errors import RequestError, shown
from tsllm.gateway.http.errors import error_response
from tsllm.gateway.http.keys import ADMIN
from tsllm.gateway.http.security import Security
from tsllm.gateway.monitoring import Monitoring
from tsllm.gateway.request_record import CLIENT_GONE

Access = Literal["open", "admin", "key"]
F = TypeVar("F", bound=Callable[..., Any])

_HOW_TO_SEND = "Send it as `Authorization: Bearer KEY` or `x-api-key: KEY`."


def open_route(handler: F) -> F:
    """Marks a handler that needs no key, is not logged, and answers while the server drains."""
    vars(handler)["access"] = "open"
    return handler


def admin_route(handler: F) -> F:
    """Marks a handler that only the admin key opens."""
    vars(handler)["access"] = "admin"
    return handler


def access_of(handler: object) -> Access:
    return getattr(handler, "access", "key")


class Middleware:
    def __init__(self, security: Security, monitoring: Monitoring, max_open: Callable[[], int]) -> None:
        self.security, self.monitoring, self._max_open = security, monitoring, max_open
        self.draining = False
        self.open: set[asyncio.Task[object]] = set()  # the requests that are being served

    def reload(self) -> None:
        """For SIGHUP: read the key files and the certificate again."""
        self.security.reload()

    @web.middleware
    async def middleware(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        access = access_of(request.match_info.handler)
        if access == "open":
            return await _answer(request, handler)
        client = self.security.keys.client_of(request.headers)
        request["client"], request["id"], request["arrived"] = client or "", str(uuid.uuid4()), time.monotonic()
        record, status = self.monitoring.begin(request), CLIENT_GONE
        task = asyncio.current_task()
        assert task
        try:
            try:
                self._authorize(request, client, access)
                self._check_room(access)
            except RequestError as error:
                response: web.StreamResponse = error_response(request, error)
            else:
                self.open.add(task)
                response = await _answer(request, handler)
            status = response.status
            if self.draining:
                response.force_close()
            return response
        except Exception as error:  # which aiohttp answers
            if not isinstance(error, ConnectionError):
                status = error.status if isinstance(error, web.HTTPException) else 500
            raise
        finally:
            self.open.discard(task)
            self.monitoring.end(record, request, status)

    async def add_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        """For aiohttp's on_response_prepare, so that streams and errors get them too."""
        if "id" in request:
            response.headers["X-Request-Id"] = request["id"]

    def _authorize(self, request: web.Request, client: str | None, access: Access) -> None:
        if access == "admin" and client is None:
            raise RequestError(f"The admin key is missing or wrong. {_HOW_TO_SEND}", status=401, code="invalid_api_key")
        if access == "admin" and client != ADMIN:
            raise RequestError("This route needs the admin key, not an API key.", status=403, code="admin_key_required")
        if client is None and self.security.keys.required:
            raise RequestError(f"The API key is missing or wrong. {_HOW_TO_SEND}", status=401, code="invalid_api_key")
        if client is None and self.security.origins.is_foreign(request):
            message = (
                "Pages from other sites may not call a server that has no API key, unless --allowed-origins has them."
            )
            raise RequestError(message, status=403)

    def _check_room(self, access: Access) -> None:
        """An overloaded server still hears its admin, who may be about to add workers."""
        if self.draining:
            raise RequestError("The server is stopping.", status=503, code="not_ready")
        if access != "admin" and len(self.open) >= self._max_open():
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
