"""Loads and unloads LoRA adapters while the model serves."""

import functools
import itertools
import threading
from pathlib import Path
from typing import Any, Protocol

from tsllm.engine.adapters import AdapterTable
from tsllm.engine.engine import Engine
from tsllm.errors import ModelError, RequestError, SettingsError, about, shown
from tsllm.settings import MAX_LORAS, Settings


class AdapterStore(Protocol):
    """A LoraStore, or those of all ranks."""

    @property
    def nbytes(self) -> dict[int, int]:
        """By the number of each adapter that the runner holds."""
        ...

    def prepare(self, name: str, folder: Path, source: str) -> Any: ...

    def add(self, number: int, prepared: Any) -> None: ...

    def remove(self, number: int) -> None: ...


class LoraManager:
    """Any thread but the engine's may call it. Loads take turns, and an unload does not wait for them."""

    def __init__(self, engine: Engine, table: AdapterTable, store: AdapterStore) -> None:
        self._engine, self._table, self._store = engine, table, store
        self._loading = threading.Lock()

    def load(self, name: str, folder: Path, source: str) -> None:
        _check_name(name)
        with self._loading:
            if name in self._table.loaded:
                message = f"This model has an adapter {shown(name)} already. Unload it first, or choose another name."
                raise RequestError(message, "lora_name", status=409, code="adapter_exists")
            if len(self._store.nbytes) >= MAX_LORAS:
                raise RequestError(f"This model has {MAX_LORAS} adapters, which is the limit.", "lora_name")
            with about(f"Cannot load the adapter {shown(name)}"):
                try:
                    prepared = self._store.prepare(name, folder, source)
                except (ModelError, SettingsError) as error:
                    raise RequestError(str(error), "lora_path") from error
            self._engine.between_steps(functools.partial(self._add, name, prepared)).result()

    def unload(self, name: str) -> None:
        self._engine.between_steps(functools.partial(self._retire, name)).result()

    def _add(self, name: str, prepared: Any) -> None:
        number = next(number for number in itertools.count(1) if number not in self._store.nbytes)
        try:
            self._store.add(number, prepared)
        except Exception:
            self._store.remove(number)
            raise
        self._table.add(name, number)

    def _retire(self, name: str) -> None:
        adapter = self._table.remove(name)
        self._engine.retire_adapter(adapter, functools.partial(self._store.remove, int(adapter)))


def _check_name(name: str) -> None:
    try:
        Settings.parse({"lora_modules": {name: "."}})
    except SettingsError:
        raise RequestError(
            f"{shown(name)} cannot name an adapter. A name has up to 100 letters, digits and '_.-', "
            "and starts with a letter or a digit.",
            "lora_name",
        ) from None
