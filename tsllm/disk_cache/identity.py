"""A digest of all that decides the bits in a model's KV cache. Models that differ in any of it share no file."""

import dataclasses
import functools
import hashlib
import json
import platform
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import tsllm
from tsllm.checkpoints.formats.safetensors import Tensor
from tsllm.checkpoints.parameters import Slot, Weights
from tsllm.native.abi import library_path

_SOURCES = ("checkpoints", "disk_cache", "models", "native", "runners")  # the Python that shapes a step


def model_identity(weights: Weights, facts: Mapping[str, Any], threads: int) -> bytes:
    """Reads the weights once more. `facts` are the model's configuration and formats, as JSON."""
    with ThreadPoolExecutor(threads, "tsllm-identity") as pool:
        digests = list(pool.map(_slot_digest, weights.slots))
    described = json.dumps(facts, sort_keys=True, default=repr).encode()
    return hashlib.sha256(b"".join([_engine_digest(), hashlib.sha256(described).digest(), *sorted(digests)])).digest()


def _slot_digest(slot: Slot) -> bytes:
    digest = hashlib.sha256(repr((slot.names, slot.shape, slot.layout, slot.weight.format)).encode())
    for field in dataclasses.fields(slot.weight):
        if isinstance(value := getattr(slot.weight, field.name), Tensor):
            digest.update(repr((field.name, value.dtype, value.shape)).encode())
            for rows in value.chunks():
                digest.update(value.read(*rows).data)
        else:
            digest.update(repr((field.name, value)).encode())
    return digest.digest()


@functools.cache
def _engine_digest() -> bytes:
    """The C library's sines and NumPy's powers go into RoPE, and their last bits may differ between versions."""
    digest = hashlib.sha256(repr((tsllm.__version__, platform.libc_ver(), np.__version__)).encode())
    package = Path(tsllm.__file__).parent
    for path in (library_path(), *sorted(path for name in _SOURCES for path in (package / name).rglob("*.py"))):
        digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.digest()
