"""TorchServe's continuous batching, joined to an engine. docs/torchserve.md lists the rules that this keeps."""

import functools
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from ts.context import Context

from tsllm.engine.thread import EngineThread
from tsllm.errors import RequestError
from tsllm.handlers.exchange import Exchange, as_failure
from tsllm.handlers.gateway_link import GatewayLink
from tsllm.handlers.monitor import MAX_ABANDONED_THREADS, Monitor
from tsllm.handlers.rows import Row, RowDecoder
from tsllm.handlers.scope import RequestScope
from tsllm.handlers.summary import log_request, summarize
from tsllm.protocols.http import relayed
from tsllm.protocols.http.body import Call
from tsllm.protocols.http.reply import Reply
from tsllm.protocols.routes import LOAD_ROUTE, route_name
from tsllm.protocols.service import Service
from tsllm.protocols.worker_events import Leaving
from tsllm.work.cancellation import RequestCancelled

T = TypeVar("T")

# Each call costs the JVM a millisecond or two on the engine's cores, so tokens go out in frames. New
# requests are seen only between calls, and tend to follow an arrival or a reply: then look again soon.
FRAME_SECONDS = 0.05
PROMPT_FRAME_SECONDS = 0.008


class BatchLoop:
    """TorchServe calls over and over with every live request. Each call is `admit`, `wait_for_news`, `send_frames`."""

    context: Context  # of the call

    def __init__(
        self,
        service: Service,
        engine: EngineThread,
        slots: int,
        timeout: float,
        end_worker: Callable[[], None],
        gateway: GatewayLink | None,
    ) -> None:
        """`slots` is the most rows that a call may have. `timeout` and `end_worker` are for the Monitor."""
        self.service = service
        self.engine = engine
        self.monitor = Monitor(timeout, lambda: not self._exchanges, end_worker)
        if gateway:
            self.monitor.on_stuck = lambda reason: gateway.send(Leaving(reason))
        # Answers a request, given with its row, in place of the service; or gives None. It must not block.
        self.open_own: Callable[[Call, int, RequestScope], Reply | None] = lambda call, row, scope: None
        self._slots = slots
        # No request waits for a thread: one that is blocked for a client that has gone must not take another's place.
        self._threads = ThreadPoolExecutor(2 * (slots + MAX_ABANDONED_THREADS), "tsllm-request")
        self._exchanges: dict[str, Exchange] = {}
        self._gateway = gateway
        self._tickets: dict[str, relayed.Ticket] = {}  # by TorchServe's id, as the exchanges are
        self._decoder = RowDecoder()
        self._expecting_requests = False
        self.monitor.start()

    def call(self, data: list[Row], context: Context, steps: Callable[[list[Row]], list[bytes]]) -> list[bytes]:
        self.context = context
        with self.engine.reading():
            return steps(self._decoder.decoded(data, context, self._exchanges))

    def admit(self, data: list[Row]) -> list[Exchange]:
        """Start on the requests that are new, and cancel those whose clients have gone."""
        ids = [self.context.request_ids[row] for row in range(len(data))]
        for request_id in self._exchanges.keys() - ids:
            self.monitor.cancel((exchange := self._exchanges.pop(request_id)).scope, "hang_up")
            self._tell_gateway(request_id, exchange, hung_up=True)
        served = self.service.served
        for row, request_id in enumerate(ids):
            if request_id not in self._exchanges:
                properties = self.context.get_all_request_header(row)
                if ticket := self._ticket(properties):
                    self._tickets[request_id] = ticket
                call = _call(data[row], properties, ticket)
                scope = RequestScope(self.engine, call.arrived, ticket.client if ticket else "")
                read_aside = served.hooks.reply and functools.partial(self._read_aside, scope)
                self._exchanges[request_id] = Exchange(served, call, scope, self._open(call, row, scope), read_aside)
                self._expecting_requests = True
        return [self._exchanges[request_id] for request_id in ids]

    def _ticket(self, properties: dict[str, Any]) -> relayed.Ticket | None:
        """Without a gateway, any client could have written the header."""
        header = properties.get(relayed.TICKET_HEADER)
        return relayed.read_ticket(header) if self._gateway and isinstance(header, str) else None

    def _run_aside(self, scope: RequestScope, function: Callable[[], T]) -> Future[T]:
        """Tokenizing, images, hooks and grammars can be slow, and must not hold up the streams."""
        return self._threads.submit(self.monitor.run, scope, function)

    def _open(self, call: Call, row: int, scope: RequestScope) -> Future[Reply]:
        opening: Future[Reply] = Future()
        if call.route == LOAD_ROUTE:
            opening.set_result(Reply.of({"requests": len(self.context.request_ids) - 1}))
        elif self.monitor.is_stuck and not route_name(call.route).startswith("v1/models"):
            opening.set_exception(
                RequestError("The worker is being replaced. Try again.", status=503, code="not_ready")
            )
        elif reply := self.open_own(call, row, scope):
            opening.set_result(reply)
            return opening
        else:
            self._run_aside(scope, functools.partial(self._prepare, call, scope, opening))
            return opening
        self.engine.news.set()
        return opening

    def _prepare(self, call: Call, scope: RequestScope, opening: Future[Reply]) -> None:
        """Frames, which show a hang-up, go out from when the request is accepted. So the slowest work comes later."""
        scope.postponed = []
        try:
            opening.set_result(reply := self.service.open(call))
            while scope.postponed:
                scope.postponed.pop(0)()
            if reply.choices:
                scope.add(reply.generations, await_first_token=reply.streams)
                return
        except RequestCancelled:
            pass
        except BaseException as error:  # a panic in a Rust library is no Exception
            scope.cancel(as_failure(error))
        finally:
            scope.postponed = None
        self.engine.news.set()

    def _read_aside(self, scope: RequestScope, read: Callable[[], bytes]) -> Future[bytes]:
        reading = self._run_aside(scope, read)
        reading.add_done_callback(lambda _: self.engine.news.set())
        return reading

    def wait_for_news(self, exchanges: list[Exchange]) -> list[Exchange]:
        """Let the engine run until a reply or a first token is ready, or a frame is due."""
        if not any(exchange.has_backlog for exchange in exchanges):
            self.engine.news.wait(PROMPT_FRAME_SECONDS if self._expecting_requests else FRAME_SECONDS)
        self.engine.news.clear()
        self._expecting_requests = False
        return exchanges

    def send_frames(self, exchanges: list[Exchange]) -> list[bytes]:
        """Give each request its next frame."""
        context = self.context
        frames = [exchange.next_frame(is_crowded=len(exchanges) >= self._slots) for exchange in exchanges]
        context.stopping_criteria = [lambda _, frame=frame: frame and frame.stop for frame in frames]
        for row, frame in enumerate(frames):
            if frame is None:
                del context.request_ids[row]
                continue
            context.set_response_status(frame.status, "", row)
            context.set_response_content_type(row, frame.content_type)
            for name, value in frame.headers.items():
                context.set_response_header(row, name, value)
            if frame.stop is not False:
                self._finish(row)
        return [frame.data if frame else b"" for frame in frames]

    def _finish(self, row: int) -> None:
        request_id = self.context.request_ids[row]
        exchange = self._exchanges.pop(request_id)
        self._expecting_requests = True
        self.context.metrics.add_time("HandlerTime", round((time.monotonic() - exchange.arrived) * 1000, 2), row, "ms")
        if exchange.error:
            exchange.scope.cancel()
        if self._gateway:
            self._tell_gateway(request_id, exchange, hung_up=False)
        else:
            log_request(exchange, summarize(exchange, request_id, self.service.served.name))

    def _tell_gateway(self, request_id: str, exchange: Exchange, *, hung_up: bool) -> None:
        """A health check has no id, and is not reported."""
        ticket = self._tickets.pop(request_id, None)
        if self._gateway and ticket and ticket.id:
            model = ticket.adapter or self.service.served.name
            self._gateway.send(summarize(exchange, ticket.id, model, hung_up=hung_up))


def _call(fields: dict[str, Any], properties: dict[str, Any], ticket: relayed.Ticket | None) -> Call:
    """TorchServe mixes the HTTP headers, which are strings, with a dict for each field of the body."""
    headers = {name.lower(): value for name, value in properties.items() if isinstance(value, str)}
    grpc = all(name.startswith("ts_") for name in headers)
    content_type = headers.get("content-type", "")
    if grpc or content_type.lower().startswith("multipart/"):
        parts = (value for value in properties.values() if isinstance(value, dict))
        content_type = next(parts, {}).get("content-type", "")
    arrived, adapter = time.monotonic() - (ticket.waited_seconds if ticket else 0), ticket.adapter if ticket else ""
    return Call(fields, headers.get("url_path", ""), content_type, grpc, arrived, ticket is not None, adapter)
