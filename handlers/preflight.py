"""What a worker checks before it reads any weights."""

import contextlib
import hashlib
import os
import socket
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from tsllm.archive import layout
from tsllm.archive.checks import check_known_prompt, check_model_files, check_packages, check_threads, check_unaltered
from tsllm.archive.manifest import Manifest
from tsllm.errors import SettingsError
from tsllm.settings import Settings
from tsllm.utils.findings import Finding

_PREDECESSOR_SECONDS = 3  # for a worker that is being replaced to end


def findings(folder: Path, settings: Settings, *, has_own_engine: bool) -> Iterator[Finding]:
    """torch-model-archiver's archives have no manifest of ours. Under `tsllm serve`, the installed engine runs."""
    if (folder / layout.MANIFEST).exists():
        manifest = Manifest.parse((folder / layout.MANIFEST).read_bytes())
        if has_own_engine:
            yield from _check_unchanged(folder, manifest)
            yield from check_packages(manifest.requirements)
        yield from check_model_files(manifest, lambda name: _size(folder / name))
        yield from check_unaltered(manifest, folder)
        yield from check_known_prompt(manifest, folder / layout.MODEL_FOLDER)
    yield from check_threads(settings)


def _check_unchanged(folder: Path, manifest: Manifest) -> Iterator[Finding]:
    """TorchServe links a folder into a new one for each registration. The first worker leaves a note there."""
    if not folder.is_symlink():
        return
    pin = folder.parent / layout.PIN
    with contextlib.suppress(OSError):  # such as that it is there already
        pin.symlink_to(manifest.fingerprint)
    if pin.is_symlink() and str(pin.readlink()) != manifest.fingerprint:
        message = "The archive's folder has been built again since it was registered, so it is another model now."
        yield Finding("files", "error", message, "Register it anew.")


def _size(path: Path) -> int | None:
    return path.stat().st_size if path.is_file() else None


def claim_name(name: str, version: str) -> socket.socket:
    """Be this TorchServe's only worker of a name, for as long as the result is held.

    An abstract socket's address is a lock that leaves no file and ends with its process. Nothing listens on it.
    """
    server = next((parent.pid for parent in psutil.Process().parents() if parent.name() == "java"), os.getppid())
    identity = f"{os.stat('/proc/self/ns/pid').st_ino} {server} {name} {version}"  # noqa: PTH116
    claim, deadline = socket.socket(socket.AF_UNIX), time.monotonic() + _PREDECESSOR_SECONDS
    while True:
        try:
            claim.bind(f"\0tsllm-{hashlib.sha256(identity.encode()).hexdigest()}")
            return claim
        except OSError:
            if time.monotonic() > deadline:
                claim.close()
                raise SettingsError(
                    f"{name} has a worker already, and two workers of one name stall each other's streams. Keep to one "
                    "worker. For replicas, use `tsllm serve --replicas N`, or register the archive under several names."
                ) from None
            time.sleep(0.1)
