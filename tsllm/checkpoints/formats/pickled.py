"""pytorch_model.bin, from which tensors are taken and no code is run."""

import pickle
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from tsllm.checkpoints.bridge import from_torch
from tsllm.checkpoints.formats.safetensors import Tensor
from tsllm.errors import ModelError
from tsllm.utils.files import Stamp


def read_pickled(paths: list[Path]) -> dict[str, Tensor]:
    """At most one of the files is in memory at a time."""
    held: dict[Path, dict[str, torch.Tensor]] = {}
    stamps = {path: Stamp.of(path) for path in paths}

    def shard(path: Path) -> dict[str, torch.Tensor]:
        if path not in held:
            held.clear()
            held[path] = _load(path)
        return held[path]

    def tensor(path: Path, name: str) -> Tensor:
        mapped = from_torch(shard(path)[name], lambda: shard(path)[name])

        def read(start: int, stop: int) -> np.ndarray:
            stamps[path].check(path)  # first too, since a read beyond the end of a mapped file kills the process
            rows = mapped.source(start, stop)
            stamps[path].check(path)
            return rows

        return replace(mapped, source=read)

    return {name: tensor(path, name) for path in paths for name in list(shard(path))}


def _load(path: Path) -> dict[str, torch.Tensor]:
    try:
        loaded = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError:
        raise ModelError(
            f"{path} is damaged, or holds more than tensors, and loading the rest could run code. "
            "Fetch it again, or use a safetensors copy."
        ) from None
    except Exception as error:  # torch raises whatever the damage leads to
        raise ModelError(f"{path} is not a whole PyTorch file ({str(error)[:200]}). Fetch it again.") from None
    if not isinstance(loaded, dict) or not all(isinstance(value, torch.Tensor) for value in loaded.values()):
        raise ModelError(f"{path} must map names to tensors, as a model's state_dict() does.")
    return loaded
