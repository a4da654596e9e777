"""Checks a zip's directory for unsafe names and sizes, and says where a truncated zip ends."""

import struct
import zipfile
from pathlib import Path
from typing import IO

from tsllm.archive import layout
from tsllm.errors import ModelError, shown
from tsllm.utils.sizes import format_size

MAX_ENTRIES = 100_000  # an ordinary archive may bring whole Python packages
MAX_EXPANSION = 20  # times the file's own size, which weights never come near
_ALWAYS_ALLOWED_BYTES = 256 << 20
_LOCAL_HEADER = struct.Struct("<4s14xII2H")  # the signature, the two sizes, and the lengths of the name and the extras


def sizes_in(path: Path) -> dict[str, int]:
    try:
        with zipfile.ZipFile(path) as archive:
            entries = [entry for entry in archive.infolist() if not entry.is_dir()]
    except zipfile.BadZipFile:
        raise ModelError(f"{path} is damaged: {_where_it_ends(path)}. Build or copy it again.") from None
    sizes: dict[str, int] = {}
    for entry in entries:
        add_entry(path, sizes, entry.orig_filename.removeprefix("./"), entry.file_size)
    check_expansion(path, sum(sizes.values()))
    return sizes


def open_entry(archive: zipfile.ZipFile, name: str) -> IO[bytes]:
    """Some tools, such as bsdtar, start each name with "./"."""
    return archive.open(name if name in archive.NameToInfo else f"./{name}")


def add_entry(path: Path, sizes: dict[str, int], name: str, size: int) -> None:
    layout.check_entry_name(name)
    # torch-model-archiver writes a second manifest if its extra files hold one. The later one counts.
    if name in sizes and name != layout.TORCHSERVE_MANIFEST:
        raise ModelError(f"{path} has two entries named {shown(name)}.")
    sizes[name] = size
    if len(sizes) > MAX_ENTRIES:
        raise ModelError(f"{path} has more entries than the limit of {MAX_ENTRIES}.")


def check_expansion(path: Path, total: int) -> None:
    if total > _ALWAYS_ALLOWED_BYTES and total > MAX_EXPANSION * path.stat().st_size:
        raise ModelError(
            f"{path} would unpack to {format_size(total)}, and the limit is {MAX_EXPANSION} times its size."
        )


def _where_it_ends(path: Path) -> str:
    """The directory is at the end of a zip, but each entry also has a header of its own."""
    size, last = path.stat().st_size, None
    with path.open("rb") as file:
        for _ in range(MAX_ENTRIES):
            header = file.read(_LOCAL_HEADER.size)
            if len(header) < _LOCAL_HEADER.size or not header.startswith(b"PK\x03\x04"):
                break
            _signature, stored, _unpacked, name_length, extra_length = _LOCAL_HEADER.unpack(header)
            name, extra = file.read(name_length), file.read(extra_length)
            if len(name) < name_length:
                break
            last = shown(name.decode(errors="replace"))
            if stored == 0xFFFFFFFF:  # ZIP64
                stored = int.from_bytes(extra[12:20], "little")
            if file.tell() + stored > size:
                return f"it is cut short in {last}, after {size - file.tell()} of that file's {stored} bytes"
            file.seek(stored, 1)
    return f"it is cut short or overwritten after {last}" if last else "it is not a zip file"
