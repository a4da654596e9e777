"""Compares every file of an archive with its manifest. That finds damage; it does not show who made the archive."""

from collections.abc import Iterator
from pathlib import Path

from tsllm.archive import layout
from tsllm.archive.files import Files
from tsllm.archive.manifest import Manifest
from tsllm.errors import ModelError, shown


def damage_in(path: str | Path) -> Iterator[str]:
    """One sentence for each damaged file. Raises ModelError if the manifest itself cannot be had."""
    files = Files(path)
    if layout.MANIFEST not in files.sizes and layout.ENTRY not in files.sizes:
        raise ModelError(f"`tsllm build` did not make {path}, so it has no hashes to be compared with.")
    recorded = Manifest.parse(files.read(layout.MANIFEST)).files
    with files.held_open():
        for name, entry in recorded.items():
            if name not in files.sizes:
                yield f"{shown(name)} is missing."
            elif files.sizes[name] != entry["size"]:
                yield f"{shown(name)} has {files.sizes[name]} bytes, not {entry['size']}."
            elif _sha256(files, name) != entry.get("sha256"):
                yield f"{shown(name)} has been altered: its hash is not the recorded one."
    for name in sorted(files.sizes.keys() - recorded.keys() - {layout.MANIFEST}):
        yield f"{shown(name)} is not in the manifest."


def _sha256(files: Files, name: str) -> str:
    try:
        return files.sha256(name)
    except ModelError:
        return "unreadable"
