"""The copy of tsllm inside an archive, which stock TorchServe runs, and how it compares with the installed one."""

import functools
import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from packaging.version import InvalidVersion, Version

import tsllm
from tsllm.archive import layout
from tsllm.archive.manifest import Manifest, digest_of
from tsllm.archive.writer import Entry
from tsllm.errors import ModelError, shown
from tsllm.native.abi import LIBRARY, library_path

EngineState = Literal["current", "older", "different", "newer"]  # "different" is another build of the same version

LIBRARY_ENTRY = f"tsllm/{LIBRARY}"
_NOT_FOR_WORKERS = ("cli", "torchserve", "bench", "batch", "doctor", "gateway", "calibration")


def is_engine_file(name: str) -> bool:
    return name == layout.ENTRY or name.startswith("tsllm/")


def engine_entries() -> list[Entry]:
    package = Path(tsllm.__file__).parent
    parts = [part for part in package.iterdir() if part.name not in _NOT_FOR_WORKERS]
    # Part by part, because handlers is a link in a checkout, and rglob does not follow links.
    paths = sorted(path for part in parts for path in (part.rglob("*.py") if part.is_dir() else [part]))
    return [
        Entry.of_file(layout.ENTRY, package / "archive" / "entry.py"),
        *(Entry.of_file(f"tsllm/{path.relative_to(package)}", path) for path in paths if path.suffix == ".py"),
        Entry.of_file(LIBRARY_ENTRY, library_path()),
    ]


def engine_digest(files: Mapping[str, Mapping[str, Any]]) -> str:
    """One hash of the engine among a manifest's `files`, which archives of every format version have."""
    return digest_of({name: entry.get("sha256") for name, entry in files.items() if is_engine_file(name)})


@functools.cache
def installed_digest() -> str:
    hashes = {each.name: hashlib.sha256(b"".join(each.chunks())).hexdigest() for each in engine_entries()}
    return engine_digest({name: {"sha256": value} for name, value in hashes.items()})


def engine_state(manifest: Manifest) -> EngineState:
    try:
        own, installed = Version(str(manifest.tsllm_version)), Version(tsllm.__version__)
    except InvalidVersion:
        raise ModelError(f"{layout.MANIFEST} is damaged: {shown(manifest.tsllm_version)} is not a version.") from None
    if own != installed:
        return "older" if own < installed else "newer"
    return "current" if engine_digest(manifest.files) == installed_digest() else "different"
