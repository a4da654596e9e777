"""A row of the gateway's table of routes, which both the router and /openapi.json are made from."""

from typing import NamedTuple

from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic import BaseModel
from yarl import URL

from tsllm.protocols.routes import route_name


class Endpoint(NamedTuple):
    method: str
    path: str  # as aiohttp writes it, where {name:pattern} is a variable
    handler: Handler
    summary: str
    bodies: tuple[type[BaseModel], ...] = ()  # the forms of its JSON body; none if any body will do
    query: type[BaseModel] | None = None

    def route(self) -> web.RouteDef:
        return web.route(self.method, self.path, self.handler)


def with_plain_path(request: web.BaseRequest) -> web.BaseRequest:
    """The request without doubled or trailing slashes. A redirect would not do: few clients repeat a POST."""
    path = f"/{route_name(request.rel_url.raw_path)}"
    if path == request.rel_url.raw_path:
        return request
    return request.clone(rel_url=URL.build(path=path, query_string=request.rel_url.raw_query_string, encoded=True))
