"""A worker's folder in TorchServe's store: links to an archive's private copy and to the installed engine.

TorchServe's lock is for each name, so every worker is a model of its own there, with its own manifest and YAML.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml

from tsllm.archive import layout
from tsllm.archive.contents import rendezvous_files
from tsllm.archive.ordinary import AnyArchive, OrdinaryArchive
from tsllm.archive.stock import earlier_handler
from tsllm.errors import ModelError, shown
from tsllm.protocols.worker_messages import SOCKET_FILE, SPEC_FILE, WorkerSpec
from tsllm.settings import Settings
from tsllm.torchserve import worker_yaml
from tsllm.torchserve.private_copy import check_linked_weights, copy_adapters, copy_archive

_YAML_FILE = "tsllm_worker.yaml"
_ENGINE = ("tsllm", layout.ENTRY, "tsllm_rendezvous.py", "tsllm_rendezvous-1.dist-info")
_WORKERS_OWN = (*_ENGINE, "MAR-INF", _YAML_FILE, SPEC_FILE, SOCKET_FILE)


class StoredArchive:
    """Copies an archive's files to `place`, without its engine. That can take long."""

    def __init__(self, archive: AnyArchive, place: Path) -> None:
        self.archive, self.place = archive, place
        self.is_ordinary = isinstance(archive, OrdinaryArchive)
        self._yaml = dict(archive.yaml)
        if isinstance(archive, OrdinaryArchive):
            manifest = archive.torchserve_manifest | {"model": archive.model}
            if (runtime := str(manifest.get("runtime", "python"))).lower() not in ("python", "python3"):
                raise ModelError(f"{archive.path} needs the runtime {shown(runtime)}, and only Python is served.")
        else:
            manifest = json.loads(archive.files.read(layout.TORCHSERVE_MANIFEST))
        self._manifest = manifest | {"model": manifest["model"] | {"modelName": archive.name}}
        names = [name for name in archive.files.names if name.partition("/")[0] not in _ENGINE]
        copy_archive(archive.files, names, place)
        self._handler = str(manifest["model"]["handler"])
        if not isinstance(archive, OrdinaryArchive):
            self._handler = self._installed_for(self._handler) if archive.is_stock else layout.ENTRY
            if given := Settings.parse(archive.settings).lora_modules:
                self._yaml["lora_modules"] = copy_adapters(given, place)

    @property
    def version(self) -> str:
        """The one that TorchServe knows. Its log can be read only with digits and dots."""
        return self.archive.version if re.fullmatch(r"[0-9]+(\.[0-9]+)*", self.archive.version) else "1.0"

    @property
    def requirements_file(self) -> Path | None:
        """The handler's own. Those of an archive that `tsllm build` made are its engine's, which does not run."""
        name = str(self._manifest["model"].get("requirementsFile") or "")
        is_own = self._handler != layout.ENTRY and name in self.archive.files.sizes
        return self.place / name if is_own else None

    @property
    def slots(self) -> int:
        return worker_yaml.ordinary_slots(self._yaml) if self.is_ordinary else worker_yaml.batch_size(self._yaml)

    def write_worker(
        self, folder: Path, engine: Path, replica: str, share: Mapping[str, Any], properties: Mapping[str, str]
    ) -> None:
        """`engine` is the copy of the installed package, and `properties` are the server's."""
        check_linked_weights(self.place)
        (folder / "MAR-INF").mkdir(parents=True)
        for part in self.place.iterdir():
            if part.name not in _WORKERS_OWN:
                (folder / part.name).symlink_to(part)
        (folder / "tsllm").symlink_to(engine)
        (folder / layout.ENTRY).symlink_to(engine / "archive" / "entry.py")

        if self.is_ordinary:
            values = worker_yaml.for_ordinary(self._yaml, share, properties, has_file=bool(self.archive.yaml_file))
        else:
            values = worker_yaml.for_ours(self._yaml, share, self.archive.name)
        (folder / _YAML_FILE).write_text(yaml.safe_dump(values, sort_keys=False))
        for name, text in rendezvous_files().items() if "torchrun" in values else ():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(text)

        model = {"modelName": replica, "modelVersion": self.version, "handler": layout.ENTRY, "configFile": _YAML_FILE}
        manifest = {"runtime": "python", "archiverVersion": "0.12.0", "createdOn": "now", "model": model}
        (folder / layout.TORCHSERVE_MANIFEST).write_text(json.dumps(manifest))
        threads, node = share.get("num_threads"), share.get("numa_node")
        spec = WorkerSpec(replica, self._manifest, self._handler, self.is_ordinary, threads, node)
        (folder / SPEC_FILE).write_text(json.dumps(asdict(spec)))

    def _installed_for(self, handler: str) -> str:
        """torch-model-archiver copies one of our handlers, and an old copy imports modules that have moved."""
        path = self.place / Path(handler).name
        module = earlier_handler(path.read_bytes()) if path.is_file() else None
        return f"tsllm.handlers.{module}" if module else handler
