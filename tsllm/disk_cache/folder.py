"""The folder that holds the files. Nobody but the user can enter it, and nothing outside it is ever touched."""

import contextlib
import errno
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from tsllm.errors import SettingsError

SUBFOLDER = "tsllm-prefixes"

# Backup programs skip a folder with this file (bford.info/cachedir).
_TAG, _TAG_TEXT = "CACHEDIR.TAG", b"Signature: 8a477f597d28d172789f06886806bc55\n# tsllm's prefix_cache_dir\n"


class Folder:
    """Making one creates the folder, or raises SettingsError if it cannot be private or cannot be made."""

    def __init__(self, path: str) -> None:
        try:
            self.path = Path(path).expanduser().absolute()
            with self.opened():
                pass
        except (ValueError, RuntimeError) as error:  # a null byte, or an unknown ~user
            raise SettingsError(f"prefix_cache_dir is not a usable path: {error}") from None
        except OSError as error:
            if error.errno not in (
                errno.ENOSPC,
                errno.EDQUOT,
            ):  # which may pass, and must not keep a model from loading
                raise SettingsError(f"prefix_cache_dir is {self.path}, which is unusable: {error.strerror}.") from None

    @contextlib.contextmanager
    def opened(self) -> Iterator[int]:
        """The subfolder's descriptor. It is made and checked each time, since a user may delete it at any moment.

        The checks are made on descriptors, and files are named relative to this one, so swapping a path gains nothing.
        """
        _make(self.path)
        if os.lstat(self.path).st_uid not in (os.geteuid(), 0):  # a link, as someone might leave in /tmp
            raise _unsafe("it belongs to another user")
        with descriptor(self.path, os.O_RDONLY | os.O_DIRECTORY) as outer:
            _check(outer, "it", stat.S_IWGRP | stat.S_IWOTH, "write to")
            is_new = False
            try:
                if stat.S_ISLNK(os.lstat(SUBFOLDER, dir_fd=outer).st_mode):
                    raise _unsafe(f"its {SUBFOLDER} is a symbolic link")
            except FileNotFoundError:
                with contextlib.suppress(FileExistsError):
                    os.mkdir(SUBFOLDER, 0o700, dir_fd=outer)
                    is_new = True
            with descriptor(SUBFOLDER, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, outer) as inner:
                _check(inner, f"its {SUBFOLDER}", stat.S_IRWXG | stat.S_IRWXO, "use")
                if is_new:
                    with descriptor(_TAG, os.O_WRONLY | os.O_CREAT | os.O_EXCL, inner) as tag:
                        os.write(tag, _TAG_TEXT)
                yield inner


@contextlib.contextmanager
def descriptor(name: str | Path, flags: int, folder: int | None = None) -> Iterator[int]:
    """A file that this creates has mode 0600."""
    opened = os.open(name, flags, 0o600, dir_fd=folder)
    try:
        yield opened
    finally:
        os.close(opened)


def status_of(name: str, folder: int) -> os.stat_result | None:
    """None unless it is a plain file of this user's."""
    try:
        status = os.lstat(name, dir_fd=folder)
    except FileNotFoundError:
        return None
    return status if stat.S_ISREG(status.st_mode) and status.st_uid == os.geteuid() else None


def _make(path: Path) -> None:
    """Unlike with Path.mkdir, new parents are private too."""
    if not os.path.lexists(path):
        _make(path.parent)
        with contextlib.suppress(FileExistsError):
            path.mkdir(0o700)


def _check(folder: int, name: str, forbidden: int, verb: str) -> None:
    status = os.fstat(folder)
    if status.st_uid != os.geteuid():
        raise _unsafe(f"{name} belongs to another user")
    if status.st_mode & forbidden:
        raise _unsafe(f"other users can {verb} {name} (chmod 700 ends that)")


def _unsafe(reason: str) -> OSError:
    return PermissionError(errno.EACCES, reason)
