"""A digest of all that decides the bits in a model's KV cache. Models that differ in any of it share no file."""

import dataclasses
import functools
import hashlib
import json
import platform
from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import tsllm
from tsllm.checkpoints.formats.safetensors import Tensor
from tsllm.checkpoints.parameters import Weights
from tsllm.native.abi import library_path

_SOURCES = ("checkpoints", "disk_cache", "models", "native", "runners")  # the Python that shapes a step
_HASHERS = 4


def model_identity(weights: Weights, facts: Mapping[str, Any]) -> bytes:
    """Reads the weights once more. `facts` are the model's configuration and formats, as JSON.

    Only this thread reads, since a checkpoint's tensors may share a cache. Others hash a few pieces meanwhile.
    """
    digest = hashlib.sha256(_engine_digest() + _digest(json.dumps(facts, sort_keys=True, default=repr).encode()))
    pending: deque[Future[bytes]] = deque()
    with ThreadPoolExecutor(_HASHERS, "tsllm-identity") as pool:
        for piece in _pieces(weights):
            pending.append(pool.submit(_digest, piece))
            if len(pending) > _HASHERS:
                digest.update(pending.popleft().result())
    for future in pending:
        digest.update(future.result())
    return digest.digest()


def _pieces(weights: Weights) -> Iterator[bytes | memoryview]:
    for slot in weights.slots:
        yield repr((slot.names, slot.shape, slot.layout, slot.weight.format)).encode()
        for field in dataclasses.fields(slot.weight):
            if isinstance(value := getattr(slot.weight, field.name), Tensor):
                yield repr((field.name, value.dtype, value.shape)).encode()
                yield from (value.read(*rows).data for rows in value.chunks())
            else:
                yield repr((field.name, value)).encode()


def _digest(data: bytes | memoryview) -> bytes:
    return hashlib.sha256(data).digest()


@functools.cache
def _engine_digest() -> bytes:
    """The C library's sines and NumPy's powers go into RoPE, and their last bits may differ between versions."""
    digest = hashlib.sha256(repr((tsllm.__version__, platform.libc_ver(), np.__version__)).encode())
    package = Path(tsllm.__file__).parent
    for path in (library_path(), *sorted(path for name in _SOURCES for path in (package / name).rglob("*.py"))):
        digest.update(_digest(path.read_bytes()))
    return digest.digest()
