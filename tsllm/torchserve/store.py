"""A private model store. TorchServe's lock is for each name, so a replica is the archive under another name."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from tsllm.archive import layout
from tsllm.archive.contents import rendezvous_files
from tsllm.archive.reader import Archive
from tsllm.settings import Settings
from tsllm.torchserve.private_copy import copy_adapters, copy_archive
from tsllm.torchserve.shares import divide


@dataclass(frozen=True)
class StoredModel:
    name: str
    version: str
    replicas: list[str]  # the names that TorchServe knows
    slots: int  # requests that each takes at once
    unpacked: Path  # the private copy of its files
    loras: tuple[str, ...] = ()


def fill_store(folder: Path, archives: Sequence[Archive], replicas: int = 1) -> list[StoredModel]:
    shares = divide(archives, replicas)
    return [store_one(folder, archive, shares[i], folder / f"unpacked-{i}") for i, archive in enumerate(archives)]


def store_one(
    folder: Path, archive: Archive, shares: list[dict[str, Any]], unpacked: Path, prefix: str = ""
) -> StoredModel:
    """The archive's files go to `unpacked` once. Each replica is a folder of links to them, with a YAML of its own."""
    copy_archive(archive.files, unpacked)
    given = Settings.parse(archive.settings).lora_modules
    loras = {"lora_modules": copy_adapters(given, unpacked)} if given else {}
    names = [f"{prefix}{f'r{number}-' * (len(shares) > 1)}{archive.name}" for number in range(len(shares))]
    slots = int(archive.yaml.get("batchSize", 1))
    for name, share in zip(names, shares, strict=True):
        (replica := folder / "store" / name).mkdir(parents=True)
        for part in unpacked.iterdir():
            if part.name != archive.yaml_file:
                (replica / part.name).symlink_to(part)
        (replica / layout.PIN).symlink_to(archive.manifest.fingerprint)
        own: dict[str, Any] = (
            archive.yaml | loras | share | {"served_model_name": archive.name, "maxRetryTimeoutInSec": 0}
        )
        own["batchSize"] = slots + 1  # so that the watchdog's call never waits for a request to end
        if "torchrun" in own:
            own["torchrun"] = own["torchrun"] | {"rdzv-backend": layout.RENDEZVOUS}
            _add_rendezvous(replica)
        (replica / archive.yaml_file).write_text(yaml.safe_dump(own, sort_keys=False))
    return StoredModel(archive.name, archive.version, names, slots, unpacked, tuple(archive.lora_names))


def _add_rendezvous(replica: Path) -> None:
    """An archive lacks it if it is older, is torch-model-archiver's, or was built for one rank."""
    for name, text in rendezvous_files().items():
        if not (path := replica / name).exists():
            path.parent.mkdir(exist_ok=True)
            path.write_text(text)


def remove_from_store(folder: Path, model: StoredModel) -> None:
    for path in (*(folder / "store" / name for name in model.replicas), model.unpacked):
        shutil.rmtree(path, ignore_errors=True)
