"""Working folders that do not outlast a killed process for long: the next one of their kind clears them.

Each is locked while it is in use, and the kernel lets go of the lock however its owner ends.
"""

import contextlib
import fcntl
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def scratch_folder(parent: Path | None = None, prefix: str = "tsllm-", suffix: str = ".scratch") -> Iterator[Path]:
    """A new private folder, by default among the temporary files."""
    parent = parent or Path(tempfile.gettempdir())
    with contextlib.suppress(OSError):
        for path in list(parent.iterdir()):
            if path.name.startswith(prefix) and path.name.endswith(suffix):
                _clear_if_abandoned(path)
    while True:
        folder = Path(tempfile.mkdtemp(suffix, prefix, parent))
        with contextlib.ExitStack() as stack:
            try:
                descriptor = stack.enter_context(_opened(folder))
            except FileNotFoundError:  # another process has cleared it before it was locked
                continue
            with contextlib.suppress(OSError):  # where there are no locks, nothing is cleared either
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            if folder.exists():
                stack.callback(shutil.rmtree, folder, ignore_errors=True)
                yield folder
                return


def folder_for(owner: object) -> Path:
    """A scratch folder that lasts as long as its owner."""
    stack = contextlib.ExitStack()
    weakref.finalize(owner, stack.close)
    return stack.enter_context(scratch_folder())


def _clear_if_abandoned(folder: Path) -> None:
    with contextlib.suppress(OSError), _opened(folder) as descriptor:
        if os.fstat(descriptor).st_uid == os.geteuid():
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(folder)


@contextlib.contextmanager
def _opened(folder: Path) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
