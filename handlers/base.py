"""TorchServe's continuous batching, joined to an engine. docs/torchserve.md lists the rules that this keeps."""

import functools
import logging
import os
import re
import threading
import time
from abc import abstractmethod
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from ts.context import Context
from ts.torch_handler.base_handler import BaseHandler

import tsllm
from tsllm.archive import overrides
from tsllm.archive.layout import MANIFEST, MODEL_FOLDER, settings_in
from tsllm.checkpoints.folder import Checkpoint
from tsllm.engine.thread import EngineThread
from tsllm.errors import ModelError, SettingsError
from tsllm.findings import enforce
from tsllm.handlers import preflight
from tsllm.handlers.exchange import Exchange
from tsllm.handlers.metrics import Publisher
from tsllm.handlers.summary import log_request
from tsllm.loading.loader import load_model
from tsllm.protocols import relayed
from tsllm.protocols.body import Call
from tsllm.protocols.hooks import Hooks
from tsllm.protocols.reply import Reply
from tsllm.protocols.routes import LOAD_ROUTE
from tsllm.protocols.served import Served
from tsllm.protocols.service import Service
from tsllm.settings import Settings
from tsllm.text.tokenizer import has_tokenizer

logger = logging.getLogger(__name__)

# Each call costs the JVM a millisecond or two on the engine's cores, so tokens go out in frames. New
# requests are seen only between calls, and tend to follow an arrival or a reply: then look again soon.
FRAME_SECONDS = 0.05
PROMPT_FRAME_SECONDS = 0.008

Row = dict[str, Any]


class LLMHandler(BaseHandler):  # type: ignore[misc]
    """Called over and over with every live request, while the engine runs in a thread of its own.

    A subclass may define any of these. Each sees one request, and they take turns (see Hooks):

        edit_prompt(self, prompt: str) -> str       a prompt, or the last user message of a chat
        edit_messages(self, messages: list) -> list a chat, before its template
        edit_reply(self, reply: str) -> str         the whole generated text; a stream waits for it

    To refuse a request, raise tsllm.errors.RequestError.
    """

    context: Context
    exclusive_hooks = False

    @abstractmethod
    def make_service(self, served: Served) -> Service: ...

    def check_settings(self, settings: Settings) -> None:
        """Raise SettingsError if this handler cannot work with them. Runs before the weights load."""

    def initialize(self, context: Context) -> None:
        """Load the model and generate one token, so that a worker which reports ready can serve."""
        self.context, self.manifest = context, context.manifest
        logging.getLogger().addFilter(_is_not_chatter)
        logging.getLogger("ts.service").addFilter(_is_not_chatter)
        self.model_yaml_config = context.model_yaml_config or {}
        if self.model_yaml_config.get("continuousBatching") is not True:
            raise SettingsError("The model's YAML needs `continuousBatching: true`, as `tsllm build` writes it.")
        folder = Path(context.system_properties["model_dir"])
        stored = settings_in(self.model_yaml_config, is_stock=not (folder / MANIFEST).exists())
        settings = overrides.applied(stored, overrides.from_environment(context.model_name))
        self.model_yaml_config["handler"] = settings.handler or {}
        self.check_settings(settings)
        version = str(self.manifest["model"].get("modelVersion", "1.0"))
        if os.environ.get("LOCAL_RANK", "0") == "0":
            self._claim = preflight.claim_name(context.model_name, version)
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # the cores are the engine's
        enforce(preflight.findings(folder, settings))
        # torch-model-archiver puts every file at the top.
        checkpoint = Checkpoint(folder / MODEL_FOLDER if (folder / MODEL_FOLDER).is_dir() else folder)
        if not has_tokenizer(checkpoint.folder):
            raise ModelError("The archive has no tokenizer files.")

        logger.info("tsllm %s from %s", tsllm.__version__, Path(tsllm.__file__).parent)
        gpu = context.system_properties.get("gpu_id")
        if settings.tensor_parallel_size > 1:  # TorchServe shows the ranks only the cards that it has assigned
            gpu = int(os.environ.get("LOCAL_RANK", 0))
        self.model = self._loaded = load_model(checkpoint, settings, gpu)  # a subclass may put its own in `model`
        if self.model.follow:
            threading.Thread(target=self.model.follow, name="tsllm-follower", daemon=True).start()
            self.initialized = True
            return
        name = settings.served_model_name or context.model_name
        self._service = self.make_service(Served(self.model, settings, name, version, Hooks(self)))
        self._engine = EngineThread(self.model.engine, on_broken=_end_worker)
        Publisher(self.model.engine, self._engine, name, context.model_name)
        # Tokenizing, hooks and grammars can be slow, and must not hold up the streams.
        slots = int(context.system_properties.get("batch_size") or 1)
        self._openers = ThreadPoolExecutor(2 * max(settings.max_num_seqs, slots), "tsllm-request")
        self._exchanges: dict[str, Exchange] = {}
        self._expecting_requests = False
        self.initialized = True

    def handle(self, data: list[dict[str, Any]], context: Context) -> list[bytes]:
        """Never raises, because that would fail every request in the batch."""
        return self._serve(data, context, lambda rows: self.postprocess(self.inference(self.preprocess(rows))))

    def preprocess(self, data: list[dict[str, Any]]) -> Any:
        return self._admit(data)

    def inference(self, data: Any, *args: Any, **kwargs: Any) -> Any:
        return self._wait_for_news(data)

    def postprocess(self, data: Any) -> Any:
        return self._send_frames(data)

    def _serve(self, data: list[Row], context: Context, steps: Callable[[list[Row]], list[bytes]]) -> list[bytes]:
        if self._loaded.follow:  # every rank is shown every request, and only rank 0's reply is sent
            return [b""] * len(data)
        self.context = self._batch = context
        with self._engine.reading():
            return steps(data)

    def _admit(self, data: list[Row]) -> list[Exchange]:
        """Start on the requests that are new, and cancel those whose clients have gone."""
        ids = [self._batch.request_ids[row] for row in range(len(data))]
        for request_id in self._exchanges.keys() - ids:
            self._exchanges.pop(request_id).opening.add_done_callback(self._abort)
        served = self._service.served
        for row, request_id in enumerate(ids):
            if request_id not in self._exchanges:
                call = _call(data[row], self._batch.get_all_request_header(row))
                opening = _answered({"requests": len(ids) - 1}) if call.route == LOAD_ROUTE else self._open(call, row)
                opening.add_done_callback(functools.partial(self._submit, call))
                self._exchanges[request_id] = Exchange(served, call, opening, served.hooks.reply and self._run_aside)
                self._expecting_requests = True
        return [self._exchanges[request_id] for request_id in ids]

    def _open(self, call: Call, row: int) -> Future[Reply]:
        return self._openers.submit(self._service.open, call)

    def _run_aside(self, read: Callable[[], bytes]) -> Future[bytes]:
        reading = self._openers.submit(read)
        reading.add_done_callback(lambda _: self._engine.news.set())
        return reading

    def _wait_for_news(self, exchanges: list[Exchange]) -> list[Exchange]:
        """Let the engine run until a reply or a first token is ready, or a frame is due."""
        if not any(exchange.has_backlog for exchange in exchanges):
            self._engine.news.wait(PROMPT_FRAME_SECONDS if self._expecting_requests else FRAME_SECONDS)
        self._engine.news.clear()
        self._expecting_requests = False
        return exchanges

    def _send_frames(self, exchanges: list[Exchange]) -> list[bytes]:
        """Give each request its next frame."""
        context = self._batch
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
            for generation in reply.generations:
                generation.arrived = call.arrived
            self._engine.add(reply.generations, await_first_token=reply.streams)
        elif not (reply and reply.is_deferred):
            self._engine.news.set()

    def _abort(self, opening: Future[Reply]) -> None:
        if not opening.exception():
            opening.result().cancel()
            self._engine.abort(choice.generation for choice in opening.result().choices)

    def _finish(self, row: int) -> None:
        request_id = self._batch.request_ids[row]
        exchange = self._exchanges.pop(request_id)
        self._expecting_requests = True
        self._batch.metrics.add_time("HandlerTime", round((time.monotonic() - exchange.arrived) * 1000, 2), row, "ms")
        if exchange.error:
            self._abort(exchange.opening)
        error = exchange.error or (exchange.reply.error if exchange.reply else None)
        log_request(request_id, exchange.arrived, exchange.reply, error)


def _answered(value: object) -> Future[Reply]:
    opened: Future[Reply] = Future()
    opened.set_result(Reply.of(value))
    return opened


def _end_worker() -> None:
    """A worker that cannot generate must not look ready. TorchServe starts another."""
    time.sleep(4 * FRAME_SECONDS)  # for the errors to go out
    os._exit(1)


def _is_not_chatter(record: logging.LogRecord) -> bool:
    """TorchServe's worker would log a line for every frame."""
    return not str(record.msg).startswith(("Backend received inference", "skip sending response"))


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
    return Call(fields, headers.get("url_path", ""), content_type, grpc, arrived, is_relayed=bool(waited))
