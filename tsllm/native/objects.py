"""The objects that the native core makes from a runtime: packed weights, KV caches and models."""

import ctypes
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from tsllm.native import structs
from tsllm.native.abi import (
    FORMATS,
    CacheConfig,
    ModelConfig,
    NativeAdapter,
    PackedWeightsConfig,
    RegionFields,
    StepFields,
    check,
    library,
    owned,
)
from tsllm.native.runtime import Runtime


class PackedWeights:
    """`count` matrices of one shape, tiled for the kernels. Every native weight is held in one."""

    def __init__(
        self,
        runtime: Runtime,
        weight_format: str,
        count: int,
        outputs: int,
        inputs: int,
        group: int = 1,
        levels: Sequence[int] | None = None,
    ) -> None:
        self.runtime, lib = runtime, library()  # the runtime must outlive the weights
        table = np.array(levels, np.int8).tobytes() if levels else None
        made = lib.tsllm_packed_new(
            runtime.handle, PackedWeightsConfig(FORMATS[weight_format], count, outputs, inputs, group, table)
        )
        self.handle = owned(self, made, lib.tsllm_packed_free)

    def set_rows(self, first: int, values: np.ndarray, scales: np.ndarray | None) -> None:
        """Copy contiguous rows, numbered through all the matrices, in the form that a checkpoint has them."""
        scales_address = None if scales is None else scales.ctypes.data
        check(library().tsllm_packed_set_rows(self.handle, first, len(values), values.ctypes.data, scales_address))

    def set_bias(self, values: np.ndarray) -> None:
        check(library().tsllm_packed_set_bias(self.handle, values.ctypes.data, len(values)))

    def set_adapter(self, number: int, adapter: NativeAdapter | None) -> None:
        """None removes it. Its weights are not copied, and the caller keeps them alive until then."""
        check(library().tsllm_packed_set_adapter(self.handle, number, adapter))


class KvCache:
    """The paged keys and values of some layers. `shape` is their heads, KV heads and head size."""

    def __init__(self, runtime: Runtime, layers: int, shape: tuple[int, int, int], kv_format: str, blocks: int) -> None:
        self.runtime, lib = runtime, library()
        made = lib.tsllm_cache_new(runtime.handle, CacheConfig(layers, *shape, FORMATS[kv_format], blocks))
        self.handle = owned(self, made, lib.tsllm_cache_free)
        self.kv_format = kv_format

    def blocks(self) -> np.ndarray:
        """Its memory, with a row of opaque bytes for each block."""
        return _rows(self, library().tsllm_cache_region(self.handle).contents)


class KvCacheView:
    """A cache's keys and values, for queries that have another number of heads."""

    def __init__(self, cache: KvCache, heads: int) -> None:
        self.cache, lib = cache, library()  # the cache must outlive the view
        self.handle = owned(self, lib.tsllm_cache_view(cache.handle, heads), lib.tsllm_cache_free)


class NativeModel:
    """A list of blocks. Whoever adds them keeps their packed weights and caches alive."""

    def __init__(self, runtime: Runtime, ropes: list[Any], **sizes: int) -> None:
        """`sizes` are the other fields of tsllm_model_config."""
        self.runtime, lib = runtime, library()
        self._hidden = sizes["hidden"]
        table = (structs.Rope * len(ropes))(*ropes)
        config = ModelConfig(ctypes.addressof(table), len(ropes), **sizes)
        self.handle = owned(self, lib.tsllm_model_new(runtime.handle, config), lib.tsllm_model_free)

    def add(self, block: ctypes.Structure) -> None:
        check(library().tsllm_model_add(self.handle, structs.KINDS.index(type(block)), ctypes.addressof(block)))

    def forward(self, step: StepFields) -> None:
        check(library().tsllm_forward(self.handle, step))

    def run_blocks(self, step: StepFields, blocks: range, states: np.ndarray) -> None:
        """Run some of the blocks on `states`, in place. They are contiguous float32, with a row for each token."""
        check(library().tsllm_run_blocks(self.handle, step, blocks.start, len(blocks), states.ctypes.data))

    def read_stream(self, stream: int, rows: int) -> np.ndarray:
        """A copy of a stream's first rows, as the last step left them."""
        out = np.empty((rows, self._hidden), np.float32)
        check(library().tsllm_read_stream(self.handle, stream, rows, out.ctypes.data))
        return out

    def states(self) -> list[np.ndarray]:
        """The memory of each part of its recurrent state, with a row of opaque bytes for each slot."""
        parts: list[np.ndarray] = []
        while region := library().tsllm_model_state_region(self.handle, len(parts)):
            parts.append(_rows(self, region.contents))
        return parts


def _rows(owner: object, region: RegionFields) -> np.ndarray:
    """A view, which keeps the memory's owner alive."""
    layout = {"data": (region.data, False), "shape": (region.items, region.item_bytes), "typestr": "|u1", "version": 3}
    return np.asarray(SimpleNamespace(owner=owner, __array_interface__=layout))
