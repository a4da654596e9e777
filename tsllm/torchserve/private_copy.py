"""The files that `tsllm serve` serves. They stay as they were when copied, whatever is written over their source."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path

import psutil

import tsllm
from tsllm.archive.copies import reflink
from tsllm.archive.files import Files
from tsllm.checkpoints.hub.sources import find_adapter
from tsllm.errors import ModelError
from tsllm.native.abi import LIBRARY, library_path
from tsllm.utils.files import Stamp

_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".onnx")
_ADAPTERS = "tsllm_given_loras"


def copy_engine(place: Path) -> None:
    """The installed package, so that a gateway's workers stay its own version when a new one is installed."""
    shutil.copytree(Path(tsllm.__file__).parent, place, ignore=shutil.ignore_patterns("gateway", "*.so", "*.pyc.*"))
    shutil.copyfile(library_path(), place / LIBRARY)


def copy_archive(files: Files, names: list[str], place: Path) -> None:
    """A folder's weights are linked where a copy would cost too much. See `check_linked_weights`."""
    if files.zipped:
        files.unpack(place, names)
        return
    place.mkdir(parents=True)
    source, is_costly = files.path.resolve(), _is_costly(files, place)
    for name in names:
        _copy(source / name, place / name, may_link=is_costly and name.endswith(_WEIGHTS))
    files.check_unchanged()


def copy_adapters(given: Mapping[str, str], place: Path) -> dict[str, str]:
    """The setting lora_modules, with a copy for each folder on this host. A relative path is within the archive."""
    copies = {name: place / _ADAPTERS / name for name, source in given.items() if Path(source).is_absolute()}
    for name, copy in copies.items():
        for path in find_adapter(given[name]).files:
            _copy(path, copy / path.name)
    return {**given, **{name: str(copy) for name, copy in copies.items()}}


def check_linked_weights(place: Path) -> None:
    """Call it before a worker starts, which must not load other weights than the model's other workers have."""
    if changed := [path for path in place.rglob("*") if path.is_symlink() and _has_changed(path)]:
        raise ModelError(
            f"{changed[0].readlink()} has changed since the archive was registered, so it is another model now. "
            "Register it anew, or start `tsllm serve` again or with --watch."
        )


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
