"""The size of an n-gram embedding's table, and the integers with which it hashes."""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tsllm.checkpoints.parameters import Parameter, Slot
from tsllm.errors import ModelError
from tsllm.models.blocks import NgramEmbedding

MAX_TABLE_ROWS = 1 << 30


def table_rows(least: int, heads: range, multiple: int) -> int:
    """Counting through a model's tables, head i has as many rows as the i-th prime from `least` on."""
    rows = least * heads.stop  # first, so that no time goes into the primes of tables that are far too large
    if rows <= 4 * MAX_TABLE_ROWS:
        primes = (n for n in itertools.count(max(2, least)) if (n % np.arange(2, math.isqrt(n) + 1)).all())
        rows = -(-sum(itertools.islice(primes, heads.start, heads.stop)) // multiple) * multiple
    if rows > MAX_TABLE_ROWS:
        raise ValueError(f"its n-gram embeddings have {rows} rows, and a table holds at most {MAX_TABLE_ROWS}")
    return rows


class NgramHash(NamedTuple):
    """In int64. NgramEmbedding says how they are used."""

    multipliers: np.ndarray
    head_sizes: np.ndarray
    head_offsets: np.ndarray


def read_hash(block: NgramEmbedding, slot: Callable[[Parameter], Slot]) -> NgramHash:
    """From the checkpoint, as in transformers. Raises ModelError unless every n-gram falls within the table."""

    def integers(parameter: Parameter) -> np.ndarray:
        tensor = slot(parameter).weight.tensor
        if tensor.dtype != "I64":
            raise ModelError(f"{parameter.name} is {tensor.dtype}, which may have rounded it. It must be I64.")
        return tensor.read()

    own = NgramHash(integers(block.multipliers), integers(block.head_sizes), integers(block.head_offsets))
    for size, offset in zip(own.head_sizes.tolist(), own.head_offsets.tolist(), strict=True):
        if not 0 <= offset < offset + size <= block.table.outputs:
            raise ModelError(
                f"{block.head_sizes.name} gives a head {size} rows from row {offset} on, "
                f"in a table of {block.table.outputs} rows."
            )
    return own
