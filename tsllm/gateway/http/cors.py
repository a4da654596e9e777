"""Which sites' pages may call the server from a browser. By default, none but its own. aiohttp-cors speaks CORS."""

import re
from collections.abc import Iterable
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler
from aiohttp_cors import CorsConfig, ResourceOptions
from aiohttp_cors.abc import AbstractRouterAdapter

from tsllm.errors import SettingsError, shown

_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://(?:[a-z0-9._-]+|\[[0-9a-f:]+\])(?::[0-9]{1,5})?")
_DEFAULT_PORT = re.compile(r"^(http://.*):80$|^(https://.*):443$")  # which a browser leaves out
_OWN_HOST = re.compile(r"(?:localhost|[0-9]{1,3}(?:\.[0-9]{1,3}){3}|\[[0-9a-f:.]+\])(?::[0-9]{1,5})?", re.IGNORECASE)
_OPTIONS = ResourceOptions(allow_headers="*", expose_headers=("X-Request-Id", "Retry-After"), max_age=600)


class Origins:
    """Each of `given` is an origin such as https://app.example.com, several with commas between, or * for any."""

    def __init__(self, given: Iterable[str]) -> None:
        names = [name.strip().rstrip("/").lower() for text in given for name in text.split(",") if name.strip()]
        if wrong := [name for name in names if not _ORIGIN.fullmatch(name)]:
            raise SettingsError(f"--allowed-origins takes * or the like of https://example.com, not {shown(wrong[0])}.")
        self.allowed = {_DEFAULT_PORT.sub(r"\1\2", name) for name in names}

    def allows(self, request: web.Request) -> bool:
        origin = request.headers.get("Origin")
        return origin is not None and (origin in self.allowed or "*" in self.allowed)

    def is_foreign(self, request: web.Request) -> bool:
        """A page counts as ours only under an address or localhost: any site can point its own name at this host."""
        if not (origin := request.headers.get("Origin")):
            return False
        is_ours = origin.partition("://")[2] == request.host and _OWN_HOST.fullmatch(request.host)
        return not is_ours and not self.allows(request)


class Cors(AbstractRouterAdapter):  # type: ignore[misc]
    """Applies aiohttp-cors to the whole app. Its own adapter goes by route, so a page could not read a 404 or a 405."""

    def __init__(self, app: web.Application, origins: Origins) -> None:
        self._origins, self._config = origins, dict.fromkeys(origins.allowed, _OPTIONS)
        app.middlewares.insert(0, self._middleware)  # a browser sends a preflight with no key
        app.on_response_prepare.append(self._before_headers)
        CorsConfig(app, router_adapter=self).add(app)
        if "*" in origins.allowed:
            app.on_response_prepare.append(self._allow_any)

    @web.middleware
    async def _middleware(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if not self.is_preflight_request(request):
            return await handler(request)
        response = await self._preflight(request)
        response.set_status(204)
        return response

    async def _before_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        """The library sets no Vary, and fails on a reply that has CORS headers from a user's handler."""
        response.headers.add("Vary", "Origin")
        if self._origins.allows(request) and not self.is_preflight_request(request):
            for name in ("Allow-Origin", "Allow-Credentials", "Expose-Headers"):
                response.headers.popall(f"Access-Control-{name}", None)

    async def _allow_any(self, request: web.Request, response: web.StreamResponse) -> None:
        """The library would echo whatever the request's Origin holds."""
        if self._origins.allows(request):
            response.headers["Access-Control-Allow-Origin"] = "*"

    def add_preflight_handler(self, routing_entity: object, handler: Handler, webview: bool = False) -> None:
        self._preflight = handler

    def set_config_for_routing_entity(self, routing_entity: object, config: object) -> None:
        """There is one config for all."""

    def is_preflight_request(self, request: web.Request) -> bool:
        is_asking = request.method == "OPTIONS" and "Access-Control-Request-Method" in request.headers
        return is_asking and self._origins.allows(request)

    def is_cors_enabled_on_request(self, request: web.Request) -> bool:
        return True

    async def get_preflight_request_config(self, request: web.Request, origin: str, method: str) -> dict[str, Any]:
        return self._config

    def get_non_preflight_request_config(self, request: web.Request) -> dict[str, Any]:
        return self._config
