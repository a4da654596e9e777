"""What every handler shares: the load of the model, and the batch loop that then serves it."""

import logging
import math
import os
import threading
import time
from abc import abstractmethod
from pathlib import Path
from typing import Any

import torch
from ts.context import Context
from ts.torch_handler.base_handler import BaseHandler

import tsllm
from tsllm.archive import overrides
from tsllm.archive.layout import MANIFEST, MODEL_FOLDER, RENDEZVOUS, settings_in
from tsllm.checkpoints.folder import Checkpoint
from tsllm.engine.thread import EngineThread
from tsllm.errors import ModelError, SettingsError, shown
from tsllm.handlers import gateway_link, preflight
from tsllm.handlers.batch_loop import FRAME_SECONDS, BatchLoop
from tsllm.handlers.commands import take_commands
from tsllm.handlers.metrics import EngineFigures, publish_to_gateway, publish_to_torchserve
from tsllm.handlers.rows import Row
from tsllm.handlers.worker_log import hide_chatter
from tsllm.loading.loader import load_model
from tsllm.platform.collector import calm_the_collector
from tsllm.protocols.hooks import Hooks
from tsllm.protocols.served import Served
from tsllm.protocols.service import Service
from tsllm.protocols.worker_events import Failed
from tsllm.settings import Settings
from tsllm.text.tokenizer.tokenizer import has_tokenizer
from tsllm.utils.findings import enforce

logger = logging.getLogger(__name__)

_RESPONSE_TIMEOUT = 120  # TorchServe's default
_LONGEST_GPU_STEP_SECONDS = 600  # which leaves time to compile kernels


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
    response_timeout: float | None = (
        None  # seconds for a request in its own code; by default the YAML's responseTimeout
    )

    @abstractmethod
    def make_service(self, served: Served) -> Service: ...

    def check_settings(self, settings: Settings) -> None:
        """Raise SettingsError if this handler cannot work with them. Runs before the weights load."""

    def initialize(self, context: Context) -> None:
        """Load the model and generate one token, so that a worker which reports ready can serve."""
        self.context, self.manifest = context, context.manifest
        gateway = gateway_link.current
        hide_chatter()
        self.model_yaml_config = context.model_yaml_config or {}
        if self.model_yaml_config.get("continuousBatching") is not True:
            raise SettingsError("The model's YAML needs `continuousBatching: true`, as `tsllm build` writes it.")
        folder = Path(context.system_properties["model_dir"])
        stored = settings_in(self.model_yaml_config, is_stock=not (folder / MANIFEST).exists())
        settings = overrides.applied(stored, overrides.from_environment(context.model_name))
        self.model_yaml_config["handler"] = settings.handler or {}
        self.check_settings(settings)
        if (prefixes := settings.prefix_cache_dir) and not prefixes.startswith(("/", "~")):
            raise SettingsError(
                f"prefix_cache_dir is {shown(prefixes)}, which would lie in the worker's temporary folder. "
                "Give an absolute path."
            )
        backend = (self.model_yaml_config.get("torchrun") or {}).get("rdzv-backend")
        if settings.tensor_parallel_size > 1 and backend != RENDEZVOUS:
            raise SettingsError(
                "With tensor_parallel_size, torchrun would listen on every interface, without authentication. Make the "
                "archive with `tsllm build`, or run it with `tsllm serve`: both keep the ranks on loopback."
            )
        version = str(self.manifest["model"].get("modelVersion", "1.0"))
        if not gateway and os.environ.get("LOCAL_RANK", "0") == "0":
            self._claim = preflight.claim_name(context.model_name, version)
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # the cores are the engine's
        enforce(preflight.findings(folder, settings, has_own_engine=not gateway))
        # torch-model-archiver puts every file at the top.
        model_folder = folder / MODEL_FOLDER if (folder / MODEL_FOLDER).is_dir() else folder
        checkpoint = Checkpoint(model_folder, has_final_tokenizer=(folder / MANIFEST).exists())
        if not has_tokenizer(checkpoint.folder):
            raise ModelError("The archive has no tokenizer files.")

        if not gateway:
            logger.info("tsllm %s from %s", tsllm.__version__, Path(tsllm.__file__).parent)
        gpu = context.system_properties.get("gpu_id")
        if settings.tensor_parallel_size > 1:  # TorchServe shows the ranks only the GPUs that it has assigned
            gpu = int(os.environ.get("LOCAL_RANK", 0))
        self.model = load_model(checkpoint, settings, gpu)
        self._is_follower = bool(self.model.follow)  # every rank is shown every request, and rank 0 alone replies
        if self.model.follow:
            threading.Thread(target=self.model.follow, name="tsllm-follower", daemon=True).start()
            self.initialized = True
            return
        name = settings.served_model_name or context.model_name
        service = self.make_service(Served(self.model, settings, name, version, Hooks(self)))
        calm_the_collector()
        longest_step = _LONGEST_GPU_STEP_SECONDS if torch.cuda.is_initialized() else math.inf
        engine = EngineThread(self.model.engine, longest_step=longest_step, on_broken=_end_broken_worker)
        slots = int(context.system_properties.get("batch_size") or 1)
        timeout = float(self.response_timeout or self.model_yaml_config.get("responseTimeout") or _RESPONSE_TIMEOUT)
        self._batch_loop = BatchLoop(service, engine, slots, timeout, _end_worker, gateway)
        replica = gateway.replica if gateway else context.model_name
        figures = EngineFigures(self.model.engine, engine, self._batch_loop.monitor, name, replica)
        if gateway:
            gateway.card = service.card
            take_commands(gateway, self.model, name, folder)
            publish_to_gateway(figures, gateway)
        else:
            publish_to_torchserve(figures)
        self.initialized = True

    def handle(self, data: list[Row], context: Context) -> list[bytes]:
        """Never raises, because that would fail every request in the batch."""
        if self._is_follower:
            return [b""] * len(data)
        self.context = context
        return self._batch_loop.call(
            data, context, lambda rows: self.postprocess(self.inference(self.preprocess(rows)))
        )

    def preprocess(self, data: list[Row]) -> Any:
        return self._batch_loop.admit(data)

    def inference(self, data: Any, *args: Any, **kwargs: Any) -> Any:
        return self._batch_loop.wait_for_news(data)

    def postprocess(self, data: Any) -> Any:
        return self._batch_loop.send_frames(data)


def _end_worker(reason: str = "It ended itself, since a thread of its handler could not be stopped.") -> None:
    """Make way for another worker."""
    time.sleep(4 * FRAME_SECONDS)  # for the errors to go out
    if gateway_link.current:
        gateway_link.current.send(Failed(reason))
    os._exit(1)


def _end_broken_worker() -> None:
    _end_worker("It ended itself, since its engine kept failing or was stuck in a step.")
