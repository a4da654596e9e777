"""Puts the routes behind the middleware, and serves them on a port."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Iterable

from aiohttp import web

from tsllm.gateway.http.cors import Cors
from tsllm.gateway.http.keys import ADMIN
from tsllm.gateway.http.listener import IDLE_SECONDS, Listener, listening_sockets
from tsllm.gateway.http.middleware import Middleware, open_route
from tsllm.gateway.metrics import CONTENT_TYPE


def make_app(routes: Iterable[web.RouteDef], gate: Middleware) -> web.Application:
    @open_route
    async def metrics(request: web.Request) -> web.Response:
        """Keys' names and usage are for the admin, and for each client its own."""
        client = gate.security.keys.client_of(request.headers)
        shows_all = gate.monitoring.shows_keys or client == ADMIN
        text = await gate.monitoring.metrics.render(lambda name: shows_all or name == client)
        return web.Response(body=text, headers={"Content-Type": CONTENT_TYPE})

    @open_route
    async def pod_metrics(request: web.Request) -> web.Response:
        return web.Response(body=gate.monitoring.metrics.render_pod(), headers={"Content-Type": CONTENT_TYPE})

    app = web.Application(middlewares=[gate.middleware])
    app.add_routes([*routes, web.get("/metrics", metrics), web.get("/metrics/pod", pod_metrics)])
    app.on_response_prepare.append(gate.add_headers)
    if gate.security.origins.allowed:
        Cors(app, gate.security.origins)
    return app


@contextlib.asynccontextmanager
async def serve_http(
    host: str,
    port: int,
    routes: Iterable[web.RouteDef],
    gate: Middleware,
    rewrite: Callable[[web.BaseRequest], web.BaseRequest] = lambda request: request,
) -> AsyncIterator[None]:
    """`rewrite` may change a request before its route is chosen, which a middleware cannot."""
    runner = web.AppRunner(
        make_app(routes, gate),
        access_log=None,
        handler_cancellation=True,
        auto_decompress=False,
        keepalive_timeout=IDLE_SECONDS,
        shutdown_timeout=0.5,
    )
    async with contextlib.AsyncExitStack() as stack:
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        assert runner.server
        listener, dispatch = Listener(runner.server, gate.security.certificate), runner.server.request_handler
        runner.server.request_handler = lambda request: listener.handle(rewrite(request), dispatch)
        sockets = stack.enter_context(listening_sockets(host, port))
        for work in (*map(listener.accept_forever, sockets), gate.security.watch(gate.monitoring.log.event)):
            stack.push_async_callback(_cancel, asyncio.create_task(work))
        yield


async def _cancel(task: "asyncio.Task[None]") -> None:
    task.cancel()
    await asyncio.wait([task])
