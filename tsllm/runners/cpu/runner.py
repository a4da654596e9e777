"""Hands weights, and then each step, to the C++ model."""

import ctypes
import weakref
from array import array

import numpy as np

from tsllm.checkpoints.weights import Weights
from tsllm.native.abi import FORMATS, KV_BLOCK, STRIP, Config, Norm, Step, check, kv_block_bytes, library
from tsllm.native.runtime import Runtime
from tsllm.runners.base import Footprint
from tsllm.scheduling.sequence import Span


def _padded(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def footprint(weights: Weights, kv_format: str, max_tokens: int, max_logits: int) -> Footprint:
    shape = weights.shape
    row = 2 * shape.hidden + (3 * shape.heads + 2 * shape.kv_heads + 1) * shape.head_dim + shape.intermediate
    return Footprint(
        weight_bytes=weights.nbytes,
        working_bytes=4 * (max_tokens * row + max_logits * shape.vocab),
        block_bytes=kv_block_bytes(shape.layers, shape.kv_heads, shape.head_dim, np.dtype(kv_format).itemsize),
        block_size=KV_BLOCK,
        max_positions=shape.rope.max_positions,
    )


class NativeStep:
    """A tsllm_step, with the arrays that it points into."""

    def __init__(self, spans: list[Span], logits_address: int = 0, max_logits: int = 0) -> None:
        packed, tokens, tables = self._arrays = array("i"), array("i"), array("i")
        self.num_logits = 0
        for span in spans:
            packed.extend((span.position, len(span.tokens), span.num_logits, len(tables)))
            tokens += span.tokens
            tables += span.sequence.blocks
            self.num_logits += span.num_logits
        addresses = packed.buffer_info()[0], tokens.buffer_info()[0], tables.buffer_info()[0], logits_address
        self.fields = Step(*addresses, len(spans), len(tokens), len(tables), max_logits)


class CpuRunner:
    def __init__(
        self, weights: Weights, runtime: Runtime, *, kv_format: str, num_blocks: int, max_tokens: int, max_logits: int
    ) -> None:
        shape = weights.shape
        self.vocab_size = shape.vocab
        self._runtime = runtime  # must outlive the model
        config = Config(
            *(shape.layers, shape.hidden, shape.intermediate, shape.heads, shape.kv_heads, shape.head_dim, shape.vocab),
            tied=shape.tied,
            layer_format=FORMATS[weights.layer_format],
            embedding_format=FORMATS[weights.embedding_format],
            kv_format=FORMATS[kv_format],
            kv_blocks=num_blocks,
            max_rows=max_tokens,
            norm_eps=shape.norm_eps,
            rope_scale=shape.rope.scale,
            rope_frequencies=(ctypes.c_float * len(shape.rope.frequencies))(*shape.rope.frequencies),
            windows=(ctypes.c_int32 * shape.layers)(*shape.windows),
        )
        self._model: int = library().tsllm_model_new(runtime.handle, config)
        check(not self._model)
        weakref.finalize(self, library().tsllm_model_free, self._model).atexit = False
        self._load(weights)
        self._logits = np.empty((max_logits, _padded(shape.vocab, STRIP)), np.float32)
        self._logits_address = self._logits.ctypes.data

    def run(self, spans: list[Span]) -> np.ndarray:
        step = NativeStep(spans, self._logits_address, len(self._logits))
        check(library().tsllm_forward(self._model, step.fields))
        return self._logits[: step.num_logits, : self.vocab_size]

    def _load(self, weights: Weights) -> None:
        lib = library()
        for parameter in weights.parameters:
            where = self._model, parameter.layer, parameter.kind
            if len(parameter.shape) == 1:
                vector = weights.tensors[parameter.name].read_floats()
                setter = lib.tsllm_set_norm if isinstance(parameter.kind, Norm) else lib.tsllm_set_bias
                check(setter(*where, vector.ctypes.data, len(vector)))
                continue
            for start, values, scales in weights.weight(parameter).rows(self._runtime):
                scales_address = None if scales is None else scales.ctypes.data
                check(lib.tsllm_set_rows(*where, start, len(values), values.ctypes.data, scales_address))
