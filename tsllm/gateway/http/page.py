"""The chat page and its files, under a policy that lets it load nothing else."""

from pathlib import Path

from aiohttp import web

from tsllm.gateway.http.middleware import open_route

_FOLDER = Path(__file__).with_name("static")
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src data:; frame-ancestors 'none'; base-uri 'none'; form-action 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
FILES = {"/": _FOLDER / "index.html"} | {
    f"/static/{path.relative_to(_FOLDER)}": path for path in _FOLDER.rglob("*") if path.suffix in (".css", ".js")
}


@open_route
async def serve_file(request: web.Request) -> web.Response:
    path = FILES[request.path]
    return web.Response(body=path.read_bytes(), content_type=_TYPES[path.suffix], charset="utf-8", headers=_HEADERS)
