"""What the scheduler knows of a request, and what it tells a runner."""

from array import array
from collections.abc import Iterable
from typing import NamedTuple


class Sequence:
    """Known tokens, of which the first `num_computed_tokens` have their keys and values in `blocks`."""

    def __init__(self, tokens: Iterable[int], logits_from: int | None = None) -> None:
        self.tokens = array("i", tokens)
        # Positions from here on still owe their logits, so the prefix cache may not skip them.
        self.logits_from = len(self.tokens) - 1 if logits_from is None else logits_from
        self.draft = array("i")  # guesses at the next tokens, for the next step to check
        self.num_computed_tokens = 0
        self.num_cached_tokens: int | None = None  # found in the prefix cache when first scheduled
        self.blocks = array("i")
        self.prefixes: list[int] = []  # for each full block, the prefix cache's name for the tokens up to its end

    def append(self, token: int) -> None:
        """Add the token that the last known one's logits gave. If it was the next of the draft, it is computed."""
        self.num_computed_tokens = self.logits_from = len(self.tokens)
        self.tokens.append(token)


class Span(NamedTuple):
    """The consecutive tokens of one sequence that a step computes."""

    sequence: Sequence
    position: int  # of the first token
    tokens: "array[int]"  # known ones, then any draft
    num_logits: int  # how many of the last tokens need logits
