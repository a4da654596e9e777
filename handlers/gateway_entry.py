"""What TorchServe calls in a worker of `tsllm serve`. It loads the archive's own handler and reports the outcome."""

import json
import logging
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ts.context import Context
from ts.model_loader import TsModelLoader
from ts.utils.util import get_yaml_config

from tsllm.errors import ModelError, TsllmError
from tsllm.handlers import gateway_link
from tsllm.handlers.ordinary import Handle, OrdinaryModel
from tsllm.handlers.worker_log import hide_chatter
from tsllm.protocols.worker_events import Failed, Loaded
from tsllm.protocols.worker_messages import SPEC_FILE, WorkerSpec

_BUILT_HANDLER = "tsllm_entry.py"  # in the manifest of an archive that `tsllm build` made
_MOST_CAUSE_CHARACTERS = 2000


class GatewayEntry:
    """`built_class` gives the handler's class, if `tsllm build` made the archive."""

    def __init__(self, folder: Path, built_class: Callable[[], type]) -> None:
        self._folder, self._built_class = folder, built_class
        self._spec = WorkerSpec(**json.loads((folder / SPEC_FILE).read_bytes()))
        self._link = gateway_link.connect(folder, self._spec.replica)
        self._handle: Handle = self._load  # TorchServe's first call, which has no data, is the one to load
        logging.getLogger("tsllm").addHandler(gateway_link.NoticeHandler(self._link))
        hide_chatter()
        _delete_socket_file()

    def handle(self, data: Any, context: Context) -> Any:
        return self._handle(data, context)

    def _load(self, data: None, context: Context) -> None:
        spec, link = self._spec, self._link
        context.manifest = spec.manifest
        context.model_name = context.metrics.model_name = spec.manifest["model"]["modelName"]
        try:
            if spec.is_ordinary:
                own_yaml = spec.manifest["model"].get("configFile")
                context.model_yaml_config = get_yaml_config(self._folder / own_yaml) if own_yaml else {}
                model = OrdinaryModel(spec, link)
                self._handle = model.wrapped(self._initialized(context))
            else:
                gateway_link.current = link
                self._handle = self._initialized(context)
            if link.rank == 0:
                if link.card is None:
                    raise ModelError("The handler did not load a model. Start initialize with super().initialize.")
                link.send(Loaded(link.card, os.getpid()))
        except BaseException as error:  # sys.exit() too
            link.send(Failed(_cause(error, self._folder)[:_MOST_CAUSE_CHARACTERS]))
            raise

    def _initialized(self, context: Context) -> Handle:
        if self._spec.handler == _BUILT_HANDLER:
            handler = self._built_class()()
            handle, initialize = handler.handle, handler.initialize
        else:
            handle, initialize = _entry_points(self._spec.handler)
        initialize(context)
        return handle  # type: ignore[no-any-return]


def _delete_socket_file() -> None:
    """The JVM has connected by now, and never connects again. It would leave the files of all ranks but the first."""
    server = sys.modules["__main__"].worker
    if server.sock_type == "unix":
        Path(server.sock_name).unlink(missing_ok=True)


def _entry_points(handler: str) -> tuple[Any, Any]:
    """Find a handler's `handle` and `initialize` as TorchServe does, but keep the true cause of a failed import."""
    loader, function = TsModelLoader(), None
    try:
        module, function = loader._load_handler_file(handler)
    except ImportError as error:
        try:
            module = loader._load_default_handler(handler)
        except ImportError as second:
            is_builtin = not (second.name or "").startswith("ts.torch_handler")
            raise (second if is_builtin else error) from None
    if hasattr(module, function or "handle"):
        return tuple(loader._get_function_entry_point(module, function or "handle"))
    return tuple(loader._get_class_entry_point(module))


def _cause(error: BaseException, folder: Path) -> str:
    """Sentences for whoever registered the model. No request has been seen yet, so they hold no client's text."""
    if isinstance(error, TsllmError):
        return str(error)
    message = " ".join(str(error).split())
    if isinstance(error.__cause__, ImportError) and message.startswith("The handler cannot be imported"):
        return message
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if _is_users(Path(frame.filename), folder)]
    place = f" at {Path(frames[-1].filename).name} line {frames[-1].lineno}" if frames else ""
    fix = " Install the module beside tsllm, or add it with --extra-files." * isinstance(error, ModuleNotFoundError)
    return f"The handler raised {type(error).__name__}{place}: {message.rstrip('.') or '(no message)'}.{fix}"


def _is_users(path: Path, folder: Path) -> bool:
    return path.is_relative_to(folder) and path.relative_to(folder).parts[0] not in ("tsllm", _BUILT_HANDLER)
