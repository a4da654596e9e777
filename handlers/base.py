"""TorchServe's continuous batching, joined to an engine. docs/torchserve.md lists the rules that this keeps."""

import logging
import os
import threading
import time
from abc import abstractmethod
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from ts.context import Context
from ts.torch_handler.base_handler import BaseHandler

import tsllm
from tsllm.archive.layout import MODEL_FOLDER, settings_in
from tsllm.checkpoints.folder import Checkpoint
from tsllm.engine.thread import EngineThread
from tsllm.errors import ModelError, SettingsError
from tsllm.findings import enforce
from tsllm.handlers import preflight
from tsllm.handlers.exchange import Exchange
from tsllm.handlers.metrics import Publisher
from tsllm.loading.loader import load_model
from tsllm.protocols.body import Call
from tsllm.protocols.hooks import Hooks
from tsllm.protocols.reply import Reply
from tsllm.protocols.served import Served
from tsllm.protocols.service import Service
from tsllm.settings import Settings
from tsllm.text.tokenizer import has_tokenizer

logger = logging.getLogger(__name__)

# Each call costs the JVM a millisecond or two on the engine's cores, so tokens go out in frames. New
# requests are seen only between calls, and tend to follow an arrival or a reply: then look again soon.
FRAME_SECONDS = 0.05
PROMPT_FRAME_SECONDS = 0.008


class LLMHandler(BaseHandler):  # type: ignore[misc]
    """Called over and over with every live request, while the engine runs in a thread of its own.

    A subclass may define any of these. Each sees one request, and no two run at once:

        edit_prompt(self, prompt: str) -> str       a prompt, or the last user message of a chat
        edit_messages(self, messages: list) -> list a chat, before its template
        edit_reply(self, reply: str) -> str         the whole generated text; a stream waits for it

    To refuse a request, raise tsllm.errors.RequestError.
    """

    context: Context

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
        settings = Settings.parse(settings_in(self.model_yaml_config))
        self.check_settings(settings)
        folder = Path(context.system_properties["model_dir"])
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
        self.model = load_model(checkpoint, settings, gpu)
        if self.model.follow:
            threading.Thread(target=self.model.follow, name="tsllm-follower", daemon=True).start()
            self.initialized = True
            return
        name = settings.served_model_name or context.model_name
        self._service = self.make_service(Served(self.model, settings, name, version, Hooks(self)))
        self._engine = EngineThread(self.model.engine, on_broken=_end_worker)
        Publisher(self.model.engine, self._engine, name, context.model_name)
        # Tokenizing, hooks and grammars can be slow, and must not hold up the streams.
        self._openers = ThreadPoolExecutor(settings.max_num_seqs, "tsllm-request")
        self._exchanges: dict[str, Exchange] = {}
        self._expecting_requests = False
        self.initialized = True

    def handle(self, data: list[dict[str, Any]], context: Context) -> list[bytes]:
        """Never raises, because that would fail every request in the batch."""
        if self.model.follow:  # every rank is shown every request, and only rank 0's reply is sent
            return [b""] * len(data)
        self.context = context
        with self._engine.reading():
            return self.postprocess(self.inference(self.preprocess(data)))

    def preprocess(self, data: list[dict[str, Any]]) -> list[Exchange]:
        """Start on the requests that are new, and cancel those whose clients have gone."""
        ids = [self.context.request_ids[row] for row in range(len(data))]
        for request_id in self._exchanges.keys() - ids:
            self._exchanges.pop(request_id).opening.add_done_callback(self._abort)
        for row, request_id in enumerate(ids):
            if request_id not in self._exchanges:
                call = _call(data[row], self.context.get_all_request_header(row))
                opening = self._openers.submit(self._service.open, call)
                opening.add_done_callback(self._submit)
                self._exchanges[request_id] = Exchange(self._service.served, call, opening)
                self._expecting_requests = True
        return [self._exchanges[request_id] for request_id in ids]

    def inference(self, exchanges: list[Exchange], *args: Any, **kwargs: Any) -> list[Exchange]:
        """Let the engine run until a reply or a first token is ready, or a frame is due."""
        if not any(exchange.has_backlog for exchange in exchanges):
            self._engine.news.wait(PROMPT_FRAME_SECONDS if self._expecting_requests else FRAME_SECONDS)
        self._engine.news.clear()
        self._expecting_requests = False
        return exchanges

    def postprocess(self, exchanges: list[Exchange]) -> list[bytes]:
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
            if frame.stop is not False:
                self._finish(row)
        return [frame.data if frame else b"" for frame in frames]

    def _submit(self, opening: Future[Reply]) -> None:
        reply = None if opening.exception() else opening.result()
        if reply and reply.choices:
            self._engine.add(reply.generations, await_first_token=reply.streams)
        else:
            self._engine.news.set()

    def _abort(self, opening: Future[Reply]) -> None:
        if not opening.exception():
            self._engine.abort(opening.result().generations)

    def _finish(self, row: int) -> None:
        request_id = self.context.request_ids[row]
        exchange = self._exchanges.pop(request_id)
        self._expecting_requests = True
        seconds = time.perf_counter() - exchange.arrived
        self.context.metrics.add_time("HandlerTime", round(seconds * 1000, 2), row, "ms")
        if exchange.error:
            self._abort(exchange.opening)
            logger.info("Request %s failed with %d after %.3f s", request_id, exchange.error.status, seconds)
        elif exchange.reply and (generations := exchange.reply.generations):
            prompt = sum(generation.num_prompt_tokens for generation in generations)
            output = sum(generation.num_output_tokens for generation in generations)
            summary = "Request %s: %d prompt tokens, %d generated in %.3f s, %.1f tokens/s"
            logger.info(summary, request_id, prompt, output, seconds, output / seconds)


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
    return Call(fields, headers.get("url_path", ""), content_type, grpc)
