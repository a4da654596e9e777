"""Packs a step into one buffer of integers. The buffer never moves, and it is all that a graph knows of the step.

A step is padded to the next of a few shapes. The shape fixes where each section lies, and so every tensor's size and
every kernel's grid. The block tables come last, and only as much of them is copied as the step has.
"""

import bisect
import functools
from array import array
from collections.abc import Iterable
from collections.abc import Sequence as Listed
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import numpy as np

from tsllm.native.abi import KV_BLOCK, round_up
from tsllm.runners.details import given_embeddings, is_plain, token_details
from tsllm.runners.gpu.device import GpuDevice
from tsllm.runners.gpu.kernels.adapters import TILE_ROWS
from tsllm.runners.gpu.kernels.attention import MERGE_FIELDS, MOST_SPLITS, TILE_FIELDS
from tsllm.runners.gpu.kernels.recurrent import SPAN_FIELDS, STORE_FIELDS
from tsllm.scheduling.cache_specs import FULL
from tsllm.scheduling.sequence import Span

LEAST_SPLIT = 128  # keys: fewer take less time than their merging does
_PROGRAMS_EACH = 4  # of attention, for a multiprocessor
_DRAFT_BLOCKS = 5  # by which draft tokens may lengthen a sequence's table
# Up to each number of tokens, the gap between shapes. Padding costs nothing while a step waits for memory.
_SINGLE_GAPS = ((2, 1), (4, 2), (8, 4), (64, 8), (256, 16), (512, 32), (1 << 30, 64))
_MIXED_GAPS = ((32, 16), (128, 32), (1024, 64), (2048, 128), (8192, 512), (1 << 30, 2048))

Sections = dict[str, np.ndarray]


class StepShape(NamedTuple):
    tokens: int
    is_mixed: bool  # some spans may have several tokens
    adapters: int = 0  # it has room for so many different ones; 0 if no row has one


@dataclass(frozen=True)
class Needs:
    """What a model reads of a step."""

    chunk_tokens: int  # in a tile of attention
    split_tiles: int  # enough to fill the GPU
    paged_groups: Listed[str] = (FULL,)  # the cache groups in which a sequence has a block table
    has_states: bool = False
    has_details: bool = False  # axes, horizons, segments, and which tokens' embeddings are given
    has_indexer: bool = False  # each token attends by itself, and so needs to find its block table
    adapters: int = 0  # at load

    @classmethod
    def of(cls, gpu: GpuDevice, chunk_tokens: Iterable[int], kv_heads: Iterable[int], **rest: Any) -> "Needs":
        """The tiles of attention are listed once for all layers. These are each layer's own two figures."""
        split_tiles = _PROGRAMS_EACH * gpu.processors // min(kv_heads, default=1)
        return cls(max([16, *chunk_tokens]), max(2, split_tiles), **rest)


@dataclass(frozen=True)
class Bounds:
    """The most that a step holds."""

    tokens: int
    sequences: int
    logits: int
    length: int  # of a sequence

    @classmethod
    def for_serving(cls, tokens: int, sequences: int, logits: int, max_model_len: int) -> "Bounds":
        return cls(tokens, sequences, logits, max_model_len + _DRAFT_BLOCKS * KV_BLOCK)

    @classmethod
    def of(cls, steps: Listed[list[Span]]) -> "Bounds":
        """The least that hold each of these steps."""
        tokens = max(sum(len(span.tokens) for span in spans) for spans in steps)
        logits = max(sum(max(1, span.num_logits) for span in spans) for spans in steps)
        blocks = max(len(span.sequence.blocks) for spans in steps for span in spans)
        return cls(tokens, max(map(len, steps)), logits, blocks * KV_BLOCK)


def slots_name(group: str) -> str:
    """The section that has each token's place in this cache group: its block times KV_BLOCK, plus its offset."""
    return f"{group} slots"


class Packer:
    """Turns spans into the buffer's numbers."""

    def __init__(self, needs: Needs, bounds: Bounds) -> None:
        self.needs, self.bounds = needs, bounds
        self.adapters = needs.adapters  # how many there are now; it may change between steps
        self._sizes = {
            False: _sizes(_SINGLE_GAPS, min(bounds.sequences, bounds.tokens)),
            True: _sizes(_MIXED_GAPS, bounds.tokens),
        }
        sizes = [(size, is_mixed) for is_mixed, own in self._sizes.items() for size in own]
        self.shapes = sorted({StepShape(*each, room) for each in sizes for room in (0, needs.adapters)}, reverse=True)
        self.layout = functools.cache(self._layout)
        tables = bounds.sequences * -(-bounds.length // KV_BLOCK) * len(needs.paged_groups)
        self.capacity = self.layout(StepShape(bounds.tokens, True, bounds.sequences))[1] + tables

    def split_tiles(self, shape: StepShape) -> int:
        return min(self.needs.split_tiles, shape.tokens * MOST_SPLITS)

    def _layout(self, shape: StepShape) -> tuple[dict[str, tuple[int, int, tuple[int, ...]]], int]:
        """Each section's start, end and shape; and where the tables start."""
        needs, tokens, splits = self.needs, shape.tokens, self.split_tiles(shape)
        spans, logits = min(tokens, self.bounds.sequences), min(tokens, self.bounds.logits)
        sections: dict[str, tuple[int, ...]] = {"live": (1,), "wanted": (logits,)}
        sections |= dict.fromkeys(("tokens", "positions", *map(slots_name, needs.paged_groups)), (tokens,))
        sections |= {
            "singles": (1 + spans + splits, TILE_FIELDS),
            "merges": (1 + min(spans, splits // 2), MERGE_FIELDS),
        }
        if shape.is_mixed:
            sections["chunks"] = 1 + tokens // needs.chunk_tokens + min(spans, tokens // 2), TILE_FIELDS
        if needs.has_details:
            sections |= {"axes": (tokens, 3), **dict.fromkeys(("horizons", "segments", "is_given"), (tokens,))}
        if needs.has_indexer:
            sections["table_starts"] = (tokens,)
        if needs.has_states:
            sections |= {"spans": (spans, SPAN_FIELDS), "stores": (3 * spans + tokens // KV_BLOCK, STORE_FIELDS)}
        for name, rows in (("adapted", tokens), ("adapted_logits", logits)) if shape.adapters else ():
            sections[name] = rows // TILE_ROWS + min(shape.adapters, spans), 1 + TILE_ROWS
        placed, at = {}, 0
        for name, size in sections.items():
            placed[name] = at, at + prod(size), size
            at += round_up(prod(size), 4)  # Triton compiles a kernel again for a pointer that is not aligned
        return placed, at

    def pack(self, spans: list[Span], shape: StepShape | None = None) -> tuple[StepShape, np.ndarray]:
        """In the least shape that holds the spans, unless one is given."""
        sequences, tokens = [span.sequence for span in spans], [span.tokens for span in spans]
        groups = self.needs.paged_groups
        blocks = [sequence.block_tables[groups[0]] for sequence in sequences]
        numbers = [span.position for span in spans] + [span.num_logits for span in spans] + [*map(len, tokens + blocks)]
        starts, logit_counts, counts, table_sizes = np.frombuffer(array("i", numbers), np.int32).reshape(4, -1)
        ends, total = counts.cumsum(), int(counts.sum())
        if shape is None:
            sizes = self._sizes[total > len(spans)]
            room = self.adapters if self.adapters and any(sequence.adapter for sequence in sequences) else 0
            shape = StepShape(sizes[bisect.bisect_left(sizes, total)], total > len(spans), room)
        for group in groups[1:]:  # a sequence's tables all have one length
            blocks += [sequence.block_tables[group] for sequence in sequences]
        tables = np.frombuffer(b"".join(blocks), np.int32)
        placed, fixed = self.layout(shape)
        packed = np.zeros(fixed + len(tables), np.int32)
        packed[fixed:] = tables
        out = {name: packed[start:end].reshape(size) for name, (start, end, size) in placed.items()}

        owners, within = _runs(counts)
        positions, own_tables = starts[owners] + within, table_sizes.cumsum() - table_sizes
        out["live"][0], out["positions"][:total] = total, positions
        out["tokens"][:total] = np.frombuffer(b"".join(tokens), np.int32)
        entries, offsets = own_tables[owners] + positions // KV_BLOCK, positions % KV_BLOCK
        for group, own in zip(groups, tables.reshape(len(groups), -1), strict=True):
            out[slots_name(group)][:total] = own[entries] * KV_BLOCK + offsets
        wanted = np.flatnonzero(within >= (counts - logit_counts)[owners])
        out["wanted"][: len(wanted)] = wanted

        tiles = np.stack(
            [ends - counts, counts, starts, own_tables, np.full_like(counts, len(tables) // len(groups))], 1
        )
        _list_singles(tiles[counts == 1], self.split_tiles(shape), out)
        if shape.is_mixed:
            _list_chunks(tiles[counts > 1], self.needs.chunk_tokens, out["chunks"])
        if self.needs.has_details:
            _list_details(spans, positions, out)
        if self.needs.has_indexer:
            out["table_starts"][:total] = own_tables[owners]
        if self.needs.has_states:
            _list_states(spans, tiles[:, :2], out)
        if shape.adapters:
            adapters = np.array([sequence.adapter for sequence in sequences])[owners]
            _list_adapted(adapters, out["adapted"])
            _list_adapted(adapters[wanted], out["adapted_logits"])
        return shape, packed


def _sizes(gaps: tuple[tuple[int, int], ...], most: int) -> list[int]:
    sizes = [0]
    while sizes[-1] < most:
        sizes.append(min(most, sizes[-1] + next(gap for end, gap in gaps if sizes[-1] < end)))
    return sizes[1:]


def _runs(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For runs of these lengths end to end: each place's run, and its number within that."""
    owners = np.arange(len(counts)).repeat(counts)
    return owners, np.arange(len(owners)) - (counts.cumsum() - counts)[owners]


def _fill(section: np.ndarray, rows: np.ndarray) -> None:
    section[0, 0], section[1 : 1 + len(rows), : rows.shape[1]] = len(rows), rows


def _list_singles(singles: np.ndarray, split_tiles: int, out: Sections) -> None:
    """The longest come first, so that none is left to run alone at the end."""
    singles = singles[np.argsort(-singles[:, 2], kind="stable")]
    lengths = singles[:, 2] + 1
    splits = np.minimum(np.maximum(lengths // max(LEAST_SPLIT, -(-int(lengths.sum()) // split_tiles)), 1), MOST_SPLITS)
    if not len(splits) or splits[0] == 1:
        _fill(out["singles"], singles)
        out["singles"][1:, 6] = 1
        return
    owners, split = _runs(splits)
    _fill(out["singles"], np.column_stack([singles[owners], split, splits[owners], np.arange(len(owners))]))
    _fill(out["merges"], np.stack([singles[:, 0], splits, splits.cumsum() - splits], 1)[splits > 1])


def _list_chunks(spans: np.ndarray, tile_tokens: int, section: np.ndarray) -> None:
    owners, number = _runs(-(-spans[:, 1] // tile_tokens))
    tiles, before = spans[owners], number * tile_tokens
    tiles[:, 0] += before
    tiles[:, 1] = np.minimum(tiles[:, 1] - before, tile_tokens)
    tiles[:, 2] += before
    _fill(section, tiles[np.argsort(-tiles[:, 2], kind="stable")])


def _list_details(spans: list[Span], positions: np.ndarray, out: Sections) -> None:
    total = len(positions)
    if is_plain(spans):
        out["axes"][:total], out["horizons"][:total] = positions[:, None], positions
        return
    details = token_details(spans)
    for name, field in (("axes", "axes"), ("horizons", "horizon"), ("segments", "segment")):
        out[name][:total] = details[field]
    for rows, _ in given_embeddings(spans):
        out["is_given"][rows] = 1


def _list_states(spans: list[Span], rows: np.ndarray, out: Sections) -> None:
    sources, counts = np.array([[span.state for span in spans], [len(span.stores) for span in spans]])
    out["spans"][: len(spans)] = np.column_stack([rows, sources, counts.cumsum() - counts, counts])
    stores = [number for span in spans for store in span.stores for number in store]
    out["stores"].reshape(-1)[: len(stores)] = stores


def _list_adapted(adapters: np.ndarray, section: np.ndarray) -> None:
    rows = np.argsort(adapters, kind="stable")[np.count_nonzero(adapters == 0) :]
    numbers, counts = np.unique(adapters[rows], return_counts=True)
    (owners, within), tiles = _runs(counts), -(-counts // TILE_ROWS)
    section[:, 1:] = -1
    section[: tiles.sum(), 0] = numbers.repeat(tiles) - 1
    section[(tiles.cumsum() - tiles)[owners] + within // TILE_ROWS, 1 + within % TILE_ROWS] = rows
