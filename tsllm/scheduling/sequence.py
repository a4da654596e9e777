"""What the scheduler knows of a request, and what it tells a runner."""

import functools
from array import array
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from tsllm.scheduling.cache_specs import FULL
from tsllm.scheduling.prefixes import Prefix

_EMPTY_TABLE = functools.partial(array, "i")


@dataclass(slots=True)
class RecurrentState:
    """Where a sequence's recurrent state is, and what has been saved of it. A slot of -1 is none."""

    slot: int = -1  # its own
    source: int = -1  # a saved state that its next span starts from
    position: int = 0  # how many tokens are in the state
    saved_position: int = 0
    num_offered: int = 0  # blocks at whose ends a save has been weighed
    prompt_end: int = 0
    latest: Prefix | None = None  # of its last save within the reply


class MultimodalEmbedding(NamedTuple):
    """A run of tokens whose embeddings are given, as an image's are."""

    start: int
    end: int
    key: bytes  # the same only for the same embeddings
    embeddings: Any  # float32, [tokens, parts, hidden]
    columns: int = 0  # of its grid, in a model whose positions follow that


class Sequence:
    """Known tokens, of which the first `num_computed_tokens` have their keys and values in the cache."""

    def __init__(self, tokens: Iterable[int], logits_from: int | None = None) -> None:
        self.tokens = array("i", tokens)
        # Positions from here on still owe their logits, so the prefix cache may not skip them.
        self.logits_from = len(self.tokens) - 1 if logits_from is None else logits_from
        self.request = object()  # the same for the sequences of one request, which has one share between them
        self.priority = 0  # the lowest goes first
        self.cache_salt = b""  # only sequences with the same one share cached blocks
        self.adapter = 0  # its number, from 1; 0 for the base model
        self.mm_embeddings: tuple[MultimodalEmbedding, ...] = ()  # in order
        self.whole_runs: tuple[range, ...] = ()  # of tokens that may see each other, so that no step may part them
        self.second_text = 0  # where that of an encoder's pair starts; 0 if the model does not tell them apart
        self.draft = array("i")  # draft tokens, for the next step to check
        self.num_computed_tokens = 0
        self.num_cached_tokens: int | None = None  # found in the prefix cache when first scheduled
        self.num_disk_tokens = 0  # those of them that memory alone would not have had
        self.block_tables: defaultdict[str, array[int]] = defaultdict(_EMPTY_TABLE)  # by cache group
        self.state = RecurrentState()
        self.prefixes: list[Prefix] = []  # its path in the prefix cache's tree
        self.num_published = 0  # blocks

    @property
    def blocks(self) -> "array[int]":
        """The table of the layers that keep every position."""
        return self.block_tables[FULL]

    def use_blocks(self, blocks: Iterable[int]) -> None:
        """For a sequence that no scheduler holds: give it this one table in every cache group."""
        table = array("i", blocks)
        self.block_tables = defaultdict(lambda: table)

    @property
    def gap(self) -> int:
        return len(self.tokens) - self.num_computed_tokens

    def append(self, token: int) -> None:
        """Add the token that the last known one's logits gave. If it was the next of the draft, it is computed."""
        if self.tokens[-1] < 0:
            self.tokens[-1] = token
            return
        self.num_computed_tokens = self.logits_from = len(self.tokens)
        self.tokens.append(token)

    def expect(self, index: int) -> None:
        """Add a stand-in for the next token, which a device is choosing as one of several. `append` replaces it."""
        self.num_computed_tokens = self.logits_from = len(self.tokens)
        self.tokens.append(-1 - index)


class Store(NamedTuple):
    """A slot that receives the recurrent state once this many of a span's tokens are in it.

    That is none only for a QueuingRunner, whose last token was not known in time for the step before.
    """

    num_tokens: int
    slot: int


class Span(NamedTuple):
    """The consecutive tokens of one sequence that a step computes."""

    sequence: Sequence
    position: int  # of the first token
    tokens: "array[int]"  # known ones, then any draft
    num_logits: int  # how many of the last tokens need logits
    state: int = -1  # the slot with the recurrent state before the first token; -1 for an empty one
    stores: tuple[Store, ...] = ()  # in order of their tokens
