"""TorchServe's continuous batching, joined to an engine. docs/torchserve.md lists the rules that this keeps."""

import functools
import re
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from ts.context import Context

from tsllm.engine.thread import EngineThread
from tsllm.handlers.exchange import Exchange
from tsllm.handlers.rows import Row, RowDecoder
from tsllm.handlers.summary import log_request
from tsllm.protocols import relayed
from tsllm.protocols.body import Call
from tsllm.protocols.reply import Reply
from tsllm.protocols.routes import LOAD_ROUTE
from tsllm.protocols.service import Service

# Each call costs the JVM a millisecond or two on the engine's cores, so tokens go out in frames. New
# requests are seen only between calls, and tend to follow an arrival or a reply: then look again soon.
FRAME_SECONDS = 0.05
PROMPT_FRAME_SECONDS = 0.008


class BatchLoop:
    """TorchServe calls over and over with every live request. Each call is `admit`, `wait_for_news`, `send_frames`."""

    context: Context  # of the call

    def __init__(self, service: Service, engine: EngineThread, slots: int) -> None:
        self.service = service
        self.engine = engine
        # Answers a request, given with its row, in place of the service; or gives None. It must not block.
        self.open_own: Callable[[Call, int], Reply | None] = lambda call, row: None
        # Tokenizing, hooks and grammars can be slow, and must not hold up the streams.
        self._openers = ThreadPoolExecutor(2 * slots, "tsllm-request")
        self._exchanges: dict[str, Exchange] = {}
        self._decoder = RowDecoder()
        self._expecting_requests = False

    def call(self, data: list[Row], context: Context, steps: Callable[[list[Row]], list[bytes]]) -> list[bytes]:
        self.context = context
        with self.engine.reading():
            return steps(self._decoder.decoded(data, context, self._exchanges))

    def admit(self, data: list[Row]) -> list[Exchange]:
        """Start on the requests that are new, and cancel those whose clients have gone."""
        ids = [self.context.request_ids[row] for row in range(len(data))]
        for request_id in self._exchanges.keys() - ids:
            self._exchanges.pop(request_id).opening.add_done_callback(self._abort)
        served = self.service.served
        for row, request_id in enumerate(ids):
            if request_id not in self._exchanges:
                call = _call(data[row], self.context.get_all_request_header(row))
                opening = self._open(call, row)
                opening.add_done_callback(functools.partial(self._submit, call))
                self._exchanges[request_id] = Exchange(served, call, opening, served.hooks.reply and self._run_aside)
                self._expecting_requests = True
        return [self._exchanges[request_id] for request_id in ids]

    def _open(self, call: Call, row: int) -> Future[Reply]:
        if call.route == LOAD_ROUTE:
            return _opened(Reply.of({"requests": len(self.context.request_ids) - 1}))
        reply = self.open_own(call, row)
        return _opened(reply) if reply else self._openers.submit(self.service.open, call)

    def _run_aside(self, read: Callable[[], bytes]) -> Future[bytes]:
        reading = self._openers.submit(read)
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
        frames = [exchange.next_frame() for exchange in exchanges]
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

    def _submit(self, call: Call, opening: Future[Reply]) -> None:
        reply = None if opening.exception() else opening.result()
        if reply and reply.choices:
            request = object()
            for generation in reply.generations:
                generation.arrived, generation.request = call.arrived, request
            self.engine.add(reply.generations, await_first_token=reply.streams)
        elif not (reply and reply.is_deferred):
            self.engine.news.set()

    def _abort(self, opening: Future[Reply]) -> None:
        if not opening.exception():
            opening.result().cancel()
            self.engine.abort(choice.generation for choice in opening.result().choices)

    def _finish(self, row: int) -> None:
        request_id = self.context.request_ids[row]
        exchange = self._exchanges.pop(request_id)
        self._expecting_requests = True
        self.context.metrics.add_time("HandlerTime", round((time.monotonic() - exchange.arrived) * 1000, 2), row, "ms")
        if exchange.error:
            self._abort(exchange.opening)
        error = exchange.error or (exchange.reply.error if exchange.reply else None)
        log_request(request_id, exchange.arrived, exchange.reply, error)


def _opened(reply: Reply) -> Future[Reply]:
    opened: Future[Reply] = Future()
    opened.set_result(reply)
    return opened


def _call(fields: dict[str, Any], properties: dict[str, Any]) -> Call:
    """TorchServe mixes the HTTP headers, which are strings, with a dict for each field of the body."""
    headers = {name.lower(): value for name, value in properties.items() if isinstance(value, str)}
    grpc = all(name.startswith("ts_") for name in headers)
    content_type = headers.get("content-type", "")
    if grpc or content_type.lower().startswith("multipart/"):
        parts = (value for value in properties.values() if isinstance(value, dict))
        content_type = next(parts, {}).get("content-type", "")
    waited = re.fullmatch(r"[0-9]{1,6}\.[0-9]{1,6}", headers.get(relayed.WAITED_HEADER, ""))
    arrived = time.monotonic() - (float(waited[0]) if waited else 0)
    return Call(
        fields,
        headers.get("url_path", ""),
        content_type,
        grpc,
        arrived,
        bool(waited),
        headers.get(relayed.MODEL_HEADER, ""),
    )
