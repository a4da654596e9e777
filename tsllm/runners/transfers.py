"""Copies between the host and a torch device that leave the host free to go on."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch


def staged(values: np.ndarray, device: torch.device) -> torch.Tensor:
    """The values where a GPU can fetch them by itself. torch keeps that memory until the copy is done."""
    host = torch.from_numpy(values)
    return host.pin_memory() if device.type == "cuda" and host.numel() else host


def upload(values: Any, device: torch.device, dtype: type = np.float32) -> torch.Tensor:
    return staged(np.asarray(values, dtype), device).to(device, non_blocking=True)


def upload_joined(parts: Sequence[np.ndarray], device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    """Arrays end to end. They are joined where a GPU can fetch them, so the host copies them once."""
    if not parts:
        return torch.empty(0, dtype=dtype, device=device)
    shape = sum(map(len, parts)), *parts[0].shape[1:]
    host = torch.empty(shape, dtype=dtype, pin_memory=device.type == "cuda" and shape[0] > 0)
    np.concatenate(parts, out=host.numpy())
    return host.to(device, non_blocking=True)


def download(tensor: torch.Tensor) -> Callable[[], np.ndarray]:
    """Start the copy. What is returned waits for it, and for nothing that was queued later."""
    host = tensor.to("cpu", non_blocking=True)
    copied = torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None

    def collect() -> np.ndarray:
        if copied is not None:
            copied.synchronize()
        return np.asarray(host.numpy())

    return collect
