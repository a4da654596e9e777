"""A grammar for a text that other tokens end besides the end-of-sequence ones, as the middle of a file is."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tsllm.errors import RequestError
from tsllm.sampling.bias import mask_of
from tsllm.structured.grammar import Grammar
from tsllm.structured.masker import GrammarMasker


class GrammarWithEnds:
    """A constraint that allows `end_ids` just where its grammar lets the text end."""

    def __init__(self, grammar: Grammar, end_ids: frozenset[int]) -> None:
        self.grammar = grammar.copy()
        self.masker = _Masker(grammar.masker, end_ids)

    def advance(self, token_id: int) -> bool:
        return self.grammar.advance(token_id)


@dataclass(frozen=True)
class _Masker:
    """Equal ones share a batch."""

    inner: GrammarMasker
    end_ids: frozenset[int]

    def masks(self, constraints: Sequence[GrammarWithEnds], vocab_size: int) -> list[np.ndarray | RequestError | None]:
        grammars, ends = [each.grammar for each in constraints], mask_of(list(self.end_ids), vocab_size)
        masks = self.inner.masks(grammars, vocab_size)
        for index, (grammar, mask) in enumerate(zip(grammars, masks, strict=True)):
            if isinstance(mask, np.ndarray):
                masks[index] = mask | ends if grammar.is_accepting else mask & ~ends
        return masks
