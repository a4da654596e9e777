"""Paged attention on the CPU, in the native kernels."""

from collections import Counter

import torch
import torch.nn.functional as F

from tsllm.native.abi import ATTEND_CALL, check, kv_block_bytes, library
from tsllm.native.objects import KvCache
from tsllm.native.runtime import Runtime
from tsllm.runners.cpu.step import NativeStep
from tsllm.runners.hf.packed.batch import Batch
from tsllm.runners.hf.packed.layers import AttentionCall
from tsllm.scheduling.cache_specs import FULL


def _shape(layer: AttentionCall) -> tuple[int, int, int]:
    """The kernels have one size for keys and values, so the smaller is padded."""
    return layer.heads, layer.kv_heads, max(layer.key_size, layer.value_size)


def native_block_bytes(layers: list[AttentionCall], kv_format: str) -> int:
    shapes = Counter(_shape(layer) for layer in layers if layer.writes)
    return sum(kv_block_bytes(count, kv_heads, size, kv_format) for (_, kv_heads, size), count in shapes.items())


class NativeAttention:
    """Layers of one shape share a native cache."""

    def __init__(self, layers: list[AttentionCall], num_blocks: int, runtime: Runtime, kv_format: str) -> None:
        self._layers = layers
        self._places: dict[int, tuple[KvCache, int]] = {}  # for a layer that writes: the cache, and its number there
        for heads, kv_heads, size in dict.fromkeys(map(_shape, layers)):
            members = [layer.cache for layer in layers if layer.writes and _shape(layer) == (heads, kv_heads, size)]
            cache = KvCache(runtime, len(members), (heads, kv_heads, size), kv_format, num_blocks)
            self._places |= {member: (cache, number) for number, member in enumerate(members)}

    def __call__(
        self,
        batch: Batch,
        index: int,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        sinks: torch.Tensor | None,
    ) -> torch.Tensor:
        if index == 0:
            self._step = NativeStep(batch.spans, [FULL])
        layer = self._layers[index]
        heads, kv_heads, size = _shape(layer)
        tokens = len(batch.tokens)
        tensors = [_readable(x, (tokens, n, size)) for x, n in ((query, heads), (key, kv_heads), (value, kv_heads))]
        fields = [field for x in tensors for field in (x.data_ptr(), *x.stride()[:2])]
        if not layer.writes:
            fields[3] = 0
        sinks = None if sinks is None else sinks.float().reshape(heads).contiguous()
        out = tensors[0].new_empty((tokens, heads, size))
        cache, number = self._places[layer.cache]
        addresses = 0 if sinks is None else sinks.data_ptr(), out.data_ptr()
        arguments = ATTEND_CALL.pack(*fields, *addresses, number, layer.window, layer.scale, layer.softcap)
        check(library().tsllm_attend(cache.handle, self._step.fields, arguments))
        return out if size == layer.value_size else out[..., : layer.value_size].contiguous()


def _readable(x: torch.Tensor, shape: tuple[int, int, int]) -> torch.Tensor:
    if x.shape != shape:
        if x.shape[:2] != shape[:2] or x.shape[2] > shape[2]:
            raise ValueError(f"Attention got a tensor of {list(x.shape)} where it had learnt {list(shape)}.")
        x = F.pad(x, (0, shape[2] - x.shape[2]))
    return x if x.dtype == torch.float32 and x.stride(2) == 1 else x.float().contiguous()
