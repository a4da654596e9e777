"""The base class for a handler that is written as TorchServe's are: initialize, preprocess, inference, postprocess."""

import contextlib
import contextvars
import functools
import threading
from collections.abc import Iterator
from typing import Any

from ts.context import Context

from tsllm.engine.outputs import Output
from tsllm.errors import RequestError, shown
from tsllm.handlers.base import LLMHandler
from tsllm.handlers.batch_loop import BatchLoop
from tsllm.handlers.engine_client import EngineClient
from tsllm.handlers.method_reply import MethodReply
from tsllm.handlers.request_context import context_for
from tsllm.handlers.rows import Row
from tsllm.handlers.scope import RequestScope
from tsllm.protocols.http.body import Call, check_json_size, read_body
from tsllm.protocols.http.reply import JSON, Reply
from tsllm.protocols.predict.envelopes import as_infer_response, is_grpc_infer
from tsllm.protocols.predict.pooling import service_for
from tsllm.protocols.routes import ROUTES, route_name
from tsllm.protocols.served import Served
from tsllm.protocols.service import Service
from tsllm.sampling.params import SamplingParams
from tsllm.work.cancellation import RequestCancelled

_current_context: contextvars.ContextVar[Context | None] = contextvars.ContextVar("current_context", default=None)


class GenerationHandler(LLMHandler):
    """Each request goes through the methods by itself, as a batch of one, on a thread of its own.

    `self.context` is that request's, at index 0, and `self.llm` joins the engine's batch. Requests run at the same
    time, so keep what belongs to one off `self`.
    """

    llm: EngineClient
    builtin_routes = True  # whether v1/chat/completions and the other APIs are served as TextHandler serves them

    @property
    def context(self) -> Context:
        own = _current_context.get()
        return self.__dict__.get("_load_context") if own is None else own

    @context.setter
    def context(self, context: Context) -> None:
        if _current_context.get() is None:
            self._load_context = context

    def initialize(self, context: Context) -> None:
        """Load the model. A subclass calls this first, and may then use `self.llm`."""
        super().initialize(context)
        self.llm = EngineClient(self.model, None if self._is_follower else self._batch_loop.engine)
        if not self._is_follower:
            self._batch_loop.open_own = functools.partial(_start_request, self, self._batch_loop)

    def preprocess(self, data: list[Row]) -> Any:
        """By default, a list of one prompt: the body's text, or the `prompt` or `messages` of its JSON."""
        headers = {str(name).lower(): value for name, value in self.context.get_all_request_header(0).items()}
        body = read_body(Call(data[0], content_type=headers.get("content-type", "")))
        prompt = body if isinstance(body, str) else body.get("prompt") or body.get("messages")
        is_chat = isinstance(prompt, list) and all(isinstance(message, dict) for message in prompt)
        if not (isinstance(prompt, str) or is_chat):
            raise RequestError("Send text, or JSON with a prompt or messages.", "prompt")
        return [prompt]

    def inference(self, data: Any, *args: Any, **kwargs: Any) -> Any:
        """By default, an Output for each prompt or conversation: greedy, unless the model asks for sampling."""
        params = SamplingParams(temperature=None if self.llm.model.input_processor.defaults.samples else 0)
        is_chat = bool(data) and isinstance(data[0], list) and bool(data[0]) and isinstance(data[0][0], dict)
        return self.llm.chat(data, params) if is_chat else self.llm.generate(data, params)

    def postprocess(self, data: Any) -> Any:
        """Return a list of one reply: text, bytes, JSON, or an iterator of those. By default, an Output's text."""
        items = data if isinstance(data, list) else [data]
        return [item.text if isinstance(item, Output) else item for item in items]

    def handle(self, data: list[Row], context: Context) -> list[bytes]:
        """TorchServe's entry, with every live request. It is not for a subclass to replace."""
        if self._is_follower:
            return [b""] * len(data)
        loop = self._batch_loop
        return loop.call(data, context, lambda rows: loop.send_frames(loop.wait_for_news(loop.admit(rows))))

    def make_service(self, served: Served) -> Service:
        service = service_for(served)
        service.card["forward_headers"] = True
        return service


def _start_request(
    handler: GenerationHandler, loop: BatchLoop, call: Call, row: int, scope: RequestScope
) -> Reply | None:
    route = route_name(call.route)
    if route.startswith("v1/models") or (handler.builtin_routes and route in ROUTES):
        return None
    reply = MethodReply(scope, loop.engine.news.set, is_relayed=call.is_relayed)
    context: Context = context_for(loop.context, row, lambda piece: reply.write_piece(context, piece))

    def result() -> Any:
        if isinstance(body := call.fields.get("body"), bytes | bytearray) and call.content_type.startswith(JSON):
            check_json_size(body.decode("latin-1"))  # which may be why it is not decoded
        value = _run_methods(handler, [dict(call.fields)], scope)
        return as_infer_response(loop.service.served, call, value) if is_grpc_infer(call) else value

    def run() -> None:
        _current_context.set(context)
        with contextlib.suppress(RequestCancelled):
            loop.monitor.run(scope, lambda: reply.write(context, result))

    # Not a pool's, where what one request's methods leave on a thread would reach the next.
    threading.Thread(target=run, name="tsllm-handler", daemon=True).start()
    return reply


def _run_methods(handler: GenerationHandler, value: Any, scope: RequestScope) -> Any:
    for method in (handler.preprocess, handler.inference, handler.postprocess):
        scope.check()
        value = method(value)
    if isinstance(value, Iterator):  # postprocess is itself a generator
        return value
    if not isinstance(value, list) or len(value) != 1:
        raise RequestError(f"postprocess must return a list of one reply, not {shown(value)}.", status=500)
    return value[0]
