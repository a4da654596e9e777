"""What the management API has changed, in a file that the next server on the same store reads.

A change is applied to the file as it is at that moment, under a lock, so two servers on one store lose none of each
other's changes. A record stays while its archive is missing, since a volume may come back.
"""

import asyncio
import contextlib
import fcntl
import hashlib
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from tsllm.errors import SettingsError

FORMAT = 1
FILE_NAME = ".tsllm-state.json"


class VersionRecord(BaseModel):
    path: str | None = None  # if it was registered; relative to the store if it lies there
    url: str | None = None
    settings: dict[str, Any] = {}
    workers: int | None = Field(default=None, ge=0)
    adapters: dict[str, str] = {}  # their paths
    unloaded_adapters: list[str] = []  # of those that come with the archive
    unregistered: list[tuple[int, int]] | None = None  # the sizes and times that its files had


class ModelRecord(BaseModel):
    default: str | None = None
    versions: dict[str, VersionRecord] = {}


class Records(BaseModel):
    format: int
    models: dict[str, ModelRecord] = {}

    def model(self, name: str) -> ModelRecord:
        return self.models.setdefault(name, ModelRecord())

    def version(self, name: str, version: str) -> VersionRecord:
        return self.model(name).versions.setdefault(version, VersionRecord())

    def find(self, name: str, version: str) -> VersionRecord:
        """An empty record if there is none."""
        return self.models.get(name, ModelRecord()).versions.get(version, VersionRecord())

    def forget(self, name: str, version: str) -> VersionRecord:
        model = self.model(name)
        record = model.versions.pop(version, VersionRecord())
        model.default = None if model.default == version else model.default
        if model == ModelRecord():
            del self.models[name]
        return record

    def renumber(self, name: str, old: str, new: str) -> None:
        """Its file now holds another version."""
        was_default, record = self.model(name).default == old, self.forget(name, old)
        self.model(name).versions[new] = record
        if was_default:
            self.model(name).default = new


class SavedState:
    """Without a store, the records are only in memory."""

    def __init__(self, store: Path | None, report: Callable[[str], None]) -> None:
        self._store, self._report = store and store.expanduser().absolute(), report
        self.records = Records(format=FORMAT)
        self._writing = asyncio.Lock()

    def relative(self, path: Path) -> str:
        """So that a store may be mounted elsewhere."""
        path = path.absolute()
        for store in (self._store, self._store.resolve()) if self._store else ():
            if path.is_relative_to(store):
                return str(path.relative_to(store))
        return str(path)

    def absolute(self, path: str) -> Path:
        return (self._store or Path()) / path

    async def load(self) -> None:
        """Raises SettingsError for a file that cannot be used, which is then never written over."""
        if self._store:
            self.records = await asyncio.to_thread(self._read)

    async def change(self, edit: Callable[[Records], object]) -> None:
        """Call it with no await since the change itself, so that the file gets changes in the order that they had."""
        edit(self.records)
        if self._store:
            async with self._writing:
                try:
                    await asyncio.to_thread(self._write, edit)
                except (OSError, SettingsError) as error:
                    self._report(f"Warning: this change will be lost at a restart, since it cannot be saved: {error}")

    def _places(self) -> list[Path]:
        """The store's own file, and the one among the user's files that stands in for it if the store is read-only."""
        assert self._store
        home = Path(os.environ.get("XDG_STATE_HOME") or Path("~/.local/state").expanduser())
        digest = hashlib.sha256(os.fsencode(self._store.resolve())).hexdigest()[:16]
        return [self._store / FILE_NAME, home / "tsllm" / f"store-{digest}.json"]

    def _read(self) -> Records:
        """The newer of the two, since a store may have been read-only for a time."""
        times = {}
        for path in self._places():
            with contextlib.suppress(OSError):
                times[path] = path.stat().st_mtime_ns
        if not times:
            return Records(format=FORMAT)
        path = max(times, key=times.__getitem__)
        try:
            values = json.loads(path.read_bytes())
            if (found := values["format"]) > FORMAT:
                raise SettingsError(f"{path} has format {found}, and this tsllm reads up to {FORMAT}. Upgrade tsllm.")
            return Records.model_validate(values)
        except SettingsError:
            raise
        except OSError as error:
            raise SettingsError(f"Cannot read {path}, which lists the registered models: {error.strerror}.") from None
        except (ValidationError, ValueError, KeyError, TypeError, RecursionError):
            raise SettingsError(
                f"{path}, which lists the registered models, is damaged. Repair it, or delete it to start with none."
            ) from None

    def _write(self, edit: Callable[[Records], object]) -> None:
        own, other = self._places()
        path = own if os.access(own.parent, os.W_OK) else other
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.with_suffix(".lock").open("a") as lock:
            with contextlib.suppress(OSError):  # some network and bucket mounts have no locks
                fcntl.flock(lock, fcntl.LOCK_EX)
            edit(records := self._read())
            with (draft := path.with_suffix(".new")).open("w") as file:
                file.write(records.model_dump_json(indent=1, exclude_defaults=True))
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
