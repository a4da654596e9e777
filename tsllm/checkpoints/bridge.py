"""Converts between torch's tensors and ours, which are read a few rows at a time."""

from collections.abc import Callable

import numpy as np
import torch

from tsllm.checkpoints.formats.safetensors import Tensor

TORCH_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "F64": torch.float64}
TORCH_TYPES |= {"I8": torch.int8, "U8": torch.uint8, "I16": torch.int16, "I32": torch.int32, "I64": torch.int64}
TORCH_TYPES |= {"BOOL": torch.bool}
_NAMES = {kind: name for name, kind in TORCH_TYPES.items()}


def to_torch(tensor: Tensor) -> torch.Tensor:
    return torch.from_numpy(tensor.read()).view(TORCH_TYPES[tensor.dtype]).reshape(tensor.shape)


def from_torch(like: torch.Tensor, fetch: Callable[[], torch.Tensor]) -> Tensor:
    """`fetch` is called for every read, and gives a tensor with the shape and type of `like`."""

    def read(start: int, stop: int) -> np.ndarray:
        rows = torch.atleast_1d(fetch().detach())[start:stop]
        return np.array((rows.view(torch.uint16) if rows.dtype == torch.bfloat16 else rows).numpy(), order="C")

    return Tensor(_NAMES.get(like.dtype, str(like.dtype)), tuple(like.shape), read)
