"""A GGUF model on the hub, of which only the headers are downloaded."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from tsllm.checkpoints.formats.gguf.checkpoint import GgufCheckpoint
from tsllm.checkpoints.formats.gguf.header import MAX_HEADER_BYTES, StoredTensor, read_header
from tsllm.checkpoints.hub.downloads import remote_file
from tsllm.errors import ModelError
from tsllm.utils.scratch import folder_for

_FIRST_BYTES = 4 << 20  # enough for all but the largest vocabularies


class HollowGguf(GgufCheckpoint):
    """Its files are sparse, and its weights read as zeros. Their shapes and types are the real ones."""

    def __init__(self, hub_id: str, names: Sequence[str]) -> None:
        folder = folder_for(self)
        for name in names:
            _copy_header(*remote_file(hub_id, name), folder / Path(name).name)
        with np.errstate(all="ignore"):  # of the logarithms that undo a converter's changes
            super().__init__(folder / Path(names[0]).name)


def _copy_header(size: int, read: Callable[[int, int], bytes], path: Path) -> None:
    """With the tables of RoPE, which belong to the configuration."""
    with path.open("wb", buffering=0) as file:
        file.truncate(size)
        copied, tensors = 0, None
        while tensors is None:
            stop = min(size, max(_FIRST_BYTES, 2 * copied))
            file.write(read(copied, stop))
            copied = stop
            tensors = _tensors(path, copied, is_last_try=copied >= min(size, MAX_HEADER_BYTES))
        for tensor in tensors:
            if tensor.name.startswith("rope_"):
                file.seek(tensor.offset)
                nbytes = min(math.prod(tensor.shape[:-1]) * tensor.row_bytes, _FIRST_BYTES)
                file.write(read(tensor.offset, tensor.offset + nbytes))


def _tensors(path: Path, copied: int, *, is_last_try: bool) -> list[StoredTensor] | None:
    """None while the header may go on past what is copied."""
    try:
        tensors = read_header(path)[1]
    except ModelError:
        if is_last_try:
            raise
        return None
    return tensors if is_last_try or min((each.offset for each in tensors), default=math.inf) <= copied else None
