"""What all workers share: TorchServe's private folder, the names in it, and the JVM."""

import asyncio
import contextlib
import itertools
import re
import shutil
from collections.abc import Coroutine, Iterator, Mapping
from pathlib import Path
from typing import Any

from tsllm.gateway.control.torchserve.jvm_keeper import JvmKeeper
from tsllm.torchserve.process import STORE

_MOST_NAME_CHARACTERS = 150


class Site:
    def __init__(self, folder: Path, properties: Mapping[str, str], keeper: JvmKeeper) -> None:
        self.folder, self.properties, self.keeper = folder, properties, keeper
        self.engine = folder / "engine"  # the copy of the installed package
        self.names: set[str] = set()  # that are registered now
        self.tasks: set[asyncio.Task[None]] = set()

    def run(self, life: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        self.tasks.add(task := asyncio.create_task(life))
        task.add_done_callback(self.tasks.discard)
        return task

    @contextlib.contextmanager
    def name_for(self, replica: str) -> Iterator[tuple[str, Path]]:
        """A name that TorchServe takes and no other worker has, with its folder. If it can be, it is the replica's."""
        base = re.sub(r"[^A-Za-z0-9_.-]|\.(?=\.)", "_", replica)[:_MOST_NAME_CHARACTERS]
        if not base[:1].isalnum() or base.startswith("token"):  # a path with /token is taken for a key rotation
            base = f"m-{base}"
        candidates = itertools.chain([base], (f"{base}-{number}" for number in itertools.count(2)))
        name = next(name for name in candidates if name not in self.names)
        self.names.add(name)
        try:
            yield name, self.folder / STORE / f"w-{name}"  # TorchServe would look for a plain "logs" in its own folder
        finally:
            self.names.discard(name)

    def ordinary_card(self, created: int) -> dict[str, Any]:
        limit = int(self.properties["max_request_size"])
        return {
            "created": created,
            "owned_by": "tsllm",
            "task": "predict",
            "forward_headers": True,
            "max_body_bytes": limit,
        }

    def clear(self, folder: Path, log_name: str | None) -> None:
        """Delete a worker's folder, and torchrun's logs if it had ranks."""
        shutil.rmtree(folder, ignore_errors=True)
        if not log_name:
            return
        port = int(log_name.split("-")[1])
        for logs in self.folder.glob(f"logs/torchelastic_ts/{folder.name.removeprefix('w-')}_{port}_*"):
            shutil.rmtree(logs, ignore_errors=True)
