"""Puts a new file or folder in an old one's place in one step, so that the path always holds a whole one."""

import contextlib
import ctypes
import errno
import os
import secrets
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path

from tsllm.errors import TsllmError
from tsllm.utils.scratch import scratch_folder

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


@contextlib.contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Gives a hidden path beside `target` to write to. If the block ends well, that becomes the target."""
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with scratch_folder(target.parent, ".tsllm-", ".partial") as folder:
            yield folder / "new"
            if (folder / "new").is_dir() and target.exists():
                _exchange(folder / "new", target)
            else:
                (folder / "new").replace(target)
    except OSError as error:
        raise TsllmError(f"Cannot write {target}: {error}.") from None


def _exchange(new: Path, target: Path) -> None:
    """A rename cannot replace a folder, but Linux can swap two."""
    swap = getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None)
    if swap and swap(_AT_FDCWD, bytes(new), _AT_FDCWD, bytes(target), _RENAME_EXCHANGE) == 0:
        return
    if swap and (number := ctypes.get_errno()) not in (errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP):
        raise OSError(number, os.strerror(number))
    # NFS cannot swap. Between the two renames the old folder waits beside the target, where nothing would clear it.
    old = target.rename(target.with_name(f".{target.name[:50]}.{secrets.token_hex(4)}.old"))
    try:
        new.rename(target)
    except BaseException:
        old.rename(target)
        raise
    old.rename(new)


def copy_access(old: Path, new: Path) -> None:
    """Give `new` the owner, group, mode and extended attributes (so the ACL) of `old`. It keeps its own times."""
    was, now = old.stat(), new.stat()
    if (was.st_uid, was.st_gid) != (now.st_uid, now.st_gid):
        try:
            os.chown(new, was.st_uid, was.st_gid)
        except PermissionError:
            raise TsllmError(
                f"{old} belongs to user {was.st_uid} and group {was.st_gid}, and this user cannot give them a new "
                "file. Run this as the owner or as root, or give --output."
            ) from None
    shutil.copystat(old, new)
    os.utime(new, ns=(now.st_atime_ns, now.st_mtime_ns))


def keep_as_private(source: Path, new: Path) -> None:
    """Close a copy to the group and to others if they may not read its source."""
    closed = sum(bits for bits, read in ((0o070, 0o040), (0o007, 0o004)) if not source.stat().st_mode & read)
    new.chmod(stat.S_IMODE(new.stat().st_mode) & ~closed)


def flush_to_disk(path: Path) -> None:
    """Call it before a user's only copy is replaced, or a power cut could leave neither."""
    for each in [path, *path.rglob("*")] if path.is_dir() else [path]:
        if not each.is_symlink():
            descriptor = os.open(each, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
