"""Runs a tower's layers as native blocks, on a limited number of patches at a time."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tsllm.models.blocks import Attention, LayerNorm, Mlp, Norm
from tsllm.models.towers.description import TowerDescription, TowerLayer
from tsllm.native import structs as native
from tsllm.native.abi import KV_BLOCK, StepFields, kv_block_bytes
from tsllm.native.objects import KvCache, NativeModel
from tsllm.native.runtime import Runtime
from tsllm.runners.cpu.footprint import attention_bytes
from tsllm.runners.cpu.structures import Structures, native_rope
from tsllm.runners.details import DETAIL
from tsllm.vision.native.weights import LoadedWeights
from tsllm.work.cancellation import check_cancelled

STEP_ROWS = 1024  # which bounds the working memory, and the time that a cancelled request runs on

_RESIDUAL, _NORMED = range(2)


class _Blocks(NamedTuple):
    """A layer's blocks in the native model. A tile that is too long for a step takes `keys` and then `rest`."""

    whole: range
    keys: range
    rest: range


class _Span(NamedTuple):
    position: int
    tokens: int
    length: int  # of the sequence that it belongs to


class _Step:
    """A tsllm_step of consecutive rows, with the arrays that it points into."""

    def __init__(self, first: int, spans: Sequence[_Span], places: np.ndarray) -> None:
        counts = [span.tokens for span in spans]
        self.rows = slice(first, first + sum(counts))
        sizes = [-(-span.length // KV_BLOCK) for span in spans]
        self._table = np.arange(sum(sizes), dtype=np.int32)
        tables = zip(spans, itertools.accumulate(sizes, initial=0), sizes, strict=False)
        self._spans = np.array([(*span[:2], 0, start, size, -1, 0, 0) for span, start, size in tables], np.int32)
        details = self._details = np.zeros(sum(counts), DETAIL)
        details["axes"][:, 1:] = places[self.rows]
        details["horizon"] = np.repeat([span.position + span.tokens - 1 for span in spans], counts)
        self.fields = StepFields(
            spans=self._spans.ctypes.data,
            tables=self._table.ctypes.data,
            details=details.ctypes.data,
            num_spans=len(spans),
            num_tokens=len(details),
            num_table_entries=len(self._table),
        )


@dataclass(frozen=True)
class _Steps:
    """Either steps of whole sequences, or the two passes over one long sequence."""

    whole: Sequence[_Step] = ()
    keys: Sequence[_Step] = ()
    rest: Sequence[_Step] = ()


def row_chunks(rows: int, most: int) -> Iterator[slice]:
    """Runs of nearly equal size."""
    size = -(-rows // max(1, -(-rows // most)))
    return (slice(first, min(first + size, rows)) for first in range(0, rows, size or 1))


def working_bytes(tower: TowerDescription, rows: int, kv_format: str, threads: int) -> int:
    """An upper bound on the memory of the layers, for a tile of so many rows."""
    if not tower.layers:
        return 8 * rows * tower.hidden
    attention, inner = tower.layers[0].attention, tower.layers[0].mlp.gate.outputs
    cache = _cache_blocks(tower, rows) * kv_block_bytes(1, attention.heads, attention.head_dim, kv_format)
    step = 4 * (_step_rows(tower, rows) + 32) * (8 * (tower.hidden + 48) + inner + 48)
    return cache + step + attention_bytes(1, attention.head_dim, threads)


def _step_rows(tower: TowerDescription, rows: int) -> int:
    return min(rows, max(STEP_ROWS, (tower.window * tower.merge) ** 2))


def _cache_blocks(tower: TowerDescription, rows: int) -> int:
    """For the whole tile, or for a step of windows, of which each starts a block and has at least one token."""
    windows = _step_rows(tower, rows) // min(tower.merge**2, KV_BLOCK // 2) if tower.window else 0
    return max(-(-rows // KV_BLOCK), windows)


class Layers:
    """The layers, for tiles of one shape. Its memory is given back when it is dropped.

    `places` has each row's place on the grid, and `windows` the sizes of the windows, whose rows are consecutive.
    """

    def __init__(
        self,
        tower: TowerDescription,
        weights: LoadedWeights,
        runtime: Runtime,
        kv_format: str,
        places: np.ndarray,
        windows: Sequence[int],
    ) -> None:
        self._tower, self._places = tower, places
        self._structures = Structures(weights.matrices, weights.vectors.__getitem__)
        self._most_rows, self._count = _step_rows(tower, len(places)), 0
        ropes = []
        for attention in tower.parts(Attention)[:1]:
            shape = attention.heads, attention.kv_heads, attention.head_dim
            self._cache = KvCache(runtime, 1, shape, kv_format, _cache_blocks(tower, len(places)))
            if rope := attention.rope:
                ropes.append(native_rope(rope))
        sizes = {"hidden": tower.hidden, "outputs": tower.hidden, "vocab": 1, "max_rows": self._most_rows}
        self._model = NativeModel(runtime, ropes, **sizes, refines_ends=bool(tower.class_embedding))
        norm = tower.embedding_norm
        self._embedding_norm = self._add(
            [self._structures.of(norm, stream=_RESIDUAL, source=_RESIDUAL)] if norm else []
        )
        self._layers = [self._add_layer(layer) for layer in tower.layers]
        self._full, self._windowed = self._plan([len(places)]), self._plan(windows)

    def normalize_embeddings(self, states: np.ndarray) -> None:
        if self._embedding_norm:
            self._run([*self._full.whole, *self._full.keys], self._embedding_norm, states)

    def run_layer(self, index: int, states: np.ndarray) -> None:
        """In place. `states` is contiguous float32, with a row for each place."""
        steps, blocks = self._windowed if self._tower.layers[index].windowed else self._full, self._layers[index]
        self._run(steps.whole, blocks.whole, states)
        self._run(steps.keys, blocks.keys, states)
        self._run(steps.rest, blocks.rest, states)

    def _run(self, steps: Sequence[_Step], blocks: range, states: np.ndarray) -> None:
        for step in steps:
            check_cancelled()
            self._model.run_blocks(step.fields, blocks, states[step.rows])

    def _plan(self, lengths: Sequence[int]) -> _Steps:
        if sum(lengths[:1]) > self._most_rows:
            (length,) = lengths
            chunks = [(rows.start, rows.stop - rows.start) for rows in row_chunks(length, self._most_rows)]
            # A query sees no further than its span, and has no use for its position. So each span ends the sequence.
            return _Steps(
                keys=[_Step(first, [_Span(first, size, length)], self._places) for first, size in chunks],
                rest=[_Step(first, [_Span(length - size, size, length)], self._places) for first, size in chunks],
            )
        groups: list[tuple[int, list[_Span]]] = []
        for first, length in zip(itertools.accumulate(lengths, initial=0), lengths, strict=False):
            if not groups or first + length - groups[-1][0] > self._most_rows:
                groups.append((first, []))
            groups[-1][1].append(_Span(0, length, length))
        return _Steps(whole=[_Step(first, spans, self._places) for first, spans in groups])

    def _add_layer(self, layer: TowerLayer) -> _Blocks:
        def attending(**absent: None) -> list[Any]:
            placed = {"cache": self._cache.handle, "layer": 0, "group": 0, "rope": 0 if layer.attention.rope else -1}
            return self._residual(layer.attention_norm, layer.attention, **placed, **absent)

        mlp = self._residual(layer.mlp_norm, layer.mlp)
        whole = self._add([*attending(), *mlp])
        if len(self._places) <= self._most_rows:
            return _Blocks(whole, range(0), range(0))
        keys = self._add(attending(query=None, out=None))
        return _Blocks(whole, keys, self._add([*attending(key=None, value=None), *mlp]))

    def _residual(self, norm: Norm | LayerNorm, block: Attention | Mlp, **placed: Any) -> list[Any]:
        """An RMS norm is part of a block, and a layer norm works on a copy of the residual stream."""
        if isinstance(norm, Norm):
            wiring = native.Wiring(self._structures.of(norm), _RESIDUAL, _RESIDUAL, accumulate=True, scale=1)
            return [self._structures.of(block, wiring=wiring, **placed)]
        return [
            native.Wiring(input=_RESIDUAL, output=_NORMED, scale=1),
            self._structures.of(norm, stream=_NORMED, source=_NORMED),
            self._structures.of(
                block, wiring=native.Wiring(input=_NORMED, output=_RESIDUAL, accumulate=True, scale=1), **placed
            ),
        ]

    def _add(self, blocks: list[Any]) -> range:
        for block in blocks:
            self._model.add(block)
        self._count += len(blocks)
        return range(self._count - len(blocks), self._count)
