"""Copies that no later write to their source can change."""

import fcntl
from pathlib import Path
from typing import IO

_FICLONE = 0x40049409  # Python names it from 3.12


def reflink(source: Path, target: IO[bytes]) -> bool:
    """Fill an empty file with the source's blocks, to be copied on write. False where the file system cannot."""
    with source.open("rb") as file:
        try:
            fcntl.ioctl(target, _FICLONE, file.fileno())
        except OSError:
            return False
    return True
