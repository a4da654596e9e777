"""Which sites' pages may call the server from a browser (CORS). By default, none but its own."""

import re
from collections.abc import Iterable

from aiohttp import web

from tsllm.errors import SettingsError, shown

_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://(?:[a-z0-9._-]+|\[[0-9a-f:]+\])(?::[0-9]{1,5})?")
_DEFAULT_PORT = re.compile(r"^(http://.*):80$|^(https://.*):443$")  # which a browser leaves out
_OWN_HOST = re.compile(r"(?:localhost|[0-9]{1,3}(?:\.[0-9]{1,3}){3}|\[[0-9a-f:.]+\])(?::[0-9]{1,5})?", re.IGNORECASE)
_PREFLIGHT_SECONDS = 600


class Origins:
    """Each of `given` is an origin such as https://app.example.com, several with commas between, or * for any."""

    def __init__(self, given: Iterable[str]) -> None:
        names = [name.strip().rstrip("/").lower() for text in given for name in text.split(",") if name.strip()]
        if wrong := [name for name in names if not _ORIGIN.fullmatch(name)]:
            raise SettingsError(f"--allowed-origins takes * or the like of https://example.com, not {shown(wrong[0])}.")
        self._allowed = {_DEFAULT_PORT.sub(r"\1\2", name) for name in names}

    def is_foreign(self, request: web.Request) -> bool:
        """A page counts as ours only under an address or localhost: any site can point its own name at this host."""
        origin = request.headers.get("Origin")
        is_ours = str(origin).partition("://")[2] == request.host and _OWN_HOST.fullmatch(request.host)
        return bool(origin) and not is_ours and not self._allows(request)

    def is_preflight(self, request: web.Request) -> bool:
        return request.method == "OPTIONS" and self._allows(request)

    def preflight(self, request: web.Request) -> web.Response:
        asked = re.findall(r"[\w-]+", request.headers.get("Access-Control-Request-Headers", ""), re.ASCII)
        headers = {"Access-Control-Allow-Methods": "GET, POST, PUT", "Access-Control-Allow-Headers": ", ".join(asked)}
        return web.Response(status=204, headers=headers | {"Access-Control-Max-Age": str(_PREFLIGHT_SECONDS)})

    async def add_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        """For aiohttp's on_response_prepare, so that streams and errors get them too."""
        if self._allowed:
            response.headers.add("Vary", "Origin")
        if self._allows(request):
            origin = "*" if "*" in self._allowed else request.headers["Origin"]
            response.headers["Access-Control-Allow-Origin"] = origin
            response.headers["Access-Control-Expose-Headers"] = "X-Request-Id, Retry-After"

    def _allows(self, request: web.Request) -> bool:
        origin = request.headers.get("Origin")
        return origin is not None and bool(self._allowed & {origin, "*"})
