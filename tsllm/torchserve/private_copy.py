"""The files that `tsllm serve` serves. They stay as they were at the start, whatever is written over their source."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path

import psutil

from tsllm.archive import layout
from tsllm.archive.copies import reflink
from tsllm.archive.reader import Files
from tsllm.checkpoints.hub.sources import find_adapter
from tsllm.utils.files import Stamp

_WEIGHTS = (".safetensors", ".bin")
_ADAPTERS = "tsllm_given_loras"
_CHANGED = "changed"  # the target of a link that was withdrawn


def copy_archive(files: Files, place: Path) -> None:
    """A folder's weights are linked where a copy would cost too much. See `withdraw_if_changed`."""
    if files.zipped:
        files.unpack(place)
        return
    place.mkdir(parents=True)
    source, is_costly = files.path.resolve(), _is_costly(files, place)
    for name in files.names:
        _copy(source / name, place / name, may_link=is_costly and name.endswith(_WEIGHTS))
    files.check_unchanged()


def copy_adapters(given: Mapping[str, str], place: Path) -> dict[str, str]:
    """The setting lora_modules, with a copy for each folder on this host. A relative path is within the archive."""
    copies = {name: place / _ADAPTERS / name for name, source in given.items() if Path(source).is_absolute()}
    for name, copy in copies.items():
        for path in find_adapter(given[name]).files:
            _copy(path, copy / path.name)
    return {**given, **{name: str(copy) for name, copy in copies.items()}}


def withdraw_if_changed(replica: Path) -> None:
    """Before a worker starts: if linked weights have changed, have it refuse. An archive of any age then does."""
    place = (replica / layout.TORCHSERVE_MANIFEST).resolve().parents[1]
    changed = [path for path in place.rglob("*") if path.is_symlink() and _has_changed(path)]
    for link in [*changed, replica / layout.PIN] if changed else ():
        link.unlink()
        link.symlink_to(_CHANGED)


def _copy(source: Path, target: Path, *, may_link: bool = False) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    stamp = Stamp.of(source)
    with target.open("xb") as file:
        is_cloned = reflink(source, file)
    if may_link and not is_cloned:
        target.unlink()
        target.symlink_to(source)
        os.utime(target, ns=(stamp.mtime_ns, stamp.mtime_ns), follow_symlinks=False)
        return
    if not is_cloned:
        shutil.copyfile(source, target)
    target.chmod(source.stat().st_mode & 0o755 | 0o600)  # a handler may run a file of its own
    stamp.check(source)


def _has_changed(link: Path) -> bool:
    """The link bears the time that its target had."""
    return not link.exists() or int(link.stat().st_mtime) != int(link.lstat().st_mtime)


def _is_costly(files: Files, place: Path) -> bool:
    """A pod's model is mounted read-only beside a small disk, and a copy in memory would take the model's room."""
    kinds = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    return (
        bool(os.statvfs(files.path).f_flag & os.ST_RDONLY)
        or 2 * sum(files.sizes.values()) > shutil.disk_usage(place).free
        or next((kinds[folder] for folder in place.resolve().parents if folder in kinds), "") in ("tmpfs", "ramfs")
    )
