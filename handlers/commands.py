"""What a worker of one of our archives does on the gateway's commands."""

from pathlib import Path

from tsllm.archive.layout import MANIFEST
from tsllm.archive.manifest import Manifest
from tsllm.errors import RequestError, shown
from tsllm.handlers.gateway_link import GatewayLink
from tsllm.loading.loaded_model import LoadedModel
from tsllm.protocols.worker_messages import FinishWrites, LoadAdapter, SetThreads, UnloadAdapter


def take_commands(gateway: GatewayLink, model: LoadedModel, name: str, folder: Path) -> None:
    """They run on the link's own thread, so no stream waits while an adapter's files are read."""
    source = Manifest.parse((folder / MANIFEST).read_bytes()).source if (folder / MANIFEST).exists() else ""

    def load_adapter(command: LoadAdapter) -> None:
        if command.name == name:
            raise RequestError(f"The model is named {shown(name)}, so its adapter needs another name.", status=409)
        model.load_adapter(command.name, command.path, source)

    gateway.commands |= {
        LoadAdapter: load_adapter,
        UnloadAdapter: lambda command: model.unload_adapter(command.name),
        SetThreads: lambda command: model.set_threads(command.count),
        FinishWrites: lambda command: model.finish_writes(),
    }
