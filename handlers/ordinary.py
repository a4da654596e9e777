"""Runs a handler that is not ours in a worker of `tsllm serve`. Its requests and replies are TorchServe's own."""

import json
from collections.abc import Callable
from typing import Any

import torch
from ts.context import Context
from ts.utils.util import PredictionException

from tsllm.handlers.gateway_link import GatewayLink
from tsllm.platform.host import bind_to_node
from tsllm.protocols.hooks import log_failure
from tsllm.protocols.http.relayed import ESCAPED_HEADER
from tsllm.protocols.worker_messages import SetThreads, WorkerSpec

Handle = Callable[[Any, Context], Any]


class OrdinaryModel:
    """Make it before the handler loads, on the thread that TorchServe calls."""

    def __init__(self, spec: WorkerSpec, link: GatewayLink) -> None:
        if spec.numa_node is not None:
            bind_to_node(spec.numa_node)
        if spec.num_threads:
            torch.set_num_threads(spec.num_threads)
        self._most_threads = 0
        self._wanted_threads: int | None = None
        link.commands[SetThreads] = self._set_threads
        link.card = {"id": spec.manifest["model"]["modelName"], "object": "model"}

    def wrapped(self, handle: Handle) -> Handle:
        self._most_threads = torch.get_num_threads()  # the handler may have chosen

        def call(data: Any, context: Context) -> Any:
            count = min(self._wanted_threads or 0, self._most_threads)
            if count and count != torch.get_num_threads():
                torch.set_num_threads(count)  # which holds only for the thread that calls it
            for request in context.request_processor:
                _restore_headers(request.get_request_properties())
            try:
                return handle(data, context)
            except PredictionException:
                raise
            except Exception as error:  # of which the client hears only "Prediction failed"
                log_failure("The handler", error)
                raise

        return call

    def _set_threads(self, command: SetThreads) -> None:
        self._wanted_threads = command.count


def _restore_headers(headers: dict[str, Any]) -> None:
    """TorchServe's token is not the handler's to see, or to echo. A form's fields are among the headers, as dicts."""
    headers.pop("Authorization", None)
    if isinstance(headers.get(ESCAPED_HEADER), str):
        headers |= json.loads(headers.pop(ESCAPED_HEADER))
