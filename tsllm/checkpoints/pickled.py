"""pytorch_model.bin, from which tensors are taken and no code is run."""

import pickle
import zipfile
from pathlib import Path

import torch

from tsllm.checkpoints.bridge import from_torch
from tsllm.checkpoints.tensors import Tensor
from tsllm.errors import ModelError


def read_pickled(paths: list[Path]) -> dict[str, Tensor]:
    """At most one of the files is in memory at a time."""
    held: dict[Path, dict[str, torch.Tensor]] = {}

    def shard(path: Path) -> dict[str, torch.Tensor]:
        if path not in held:
            held.clear()
            held[path] = _load(path)
        return held[path]

    def tensor(path: Path, name: str) -> Tensor:
        return from_torch(shard(path)[name], lambda: shard(path)[name])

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
