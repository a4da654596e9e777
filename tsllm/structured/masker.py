"""Computes the masks of a whole step's grammars in one call to llguidance, which lets go of the GIL once."""

import functools
import itertools
from collections import Counter
from collections.abc import Sequence
from typing import Protocol

import llguidance
import numpy as np

from tsllm.errors import RequestError
from tsllm.platform.host import usable_threads
from tsllm.sampling.bias import fitted, full_mask, without

_MOST_THREADS = 8


class Branch(Protocol):
    """A place in one grammar."""

    origin: llguidance.LLMatcher  # the copies of one matcher share a lexer, and a lock on it

    @property
    def matcher(self) -> llguidance.LLMatcher: ...

    def failure(self) -> RequestError: ...


class Branching(Protocol):
    """A constraint that allows what any of its grammars does, or with none of them every token."""

    @property
    def grammars(self) -> Sequence[Branch]: ...

    @property
    def may_end(self) -> bool:
        """If not, the end-of-sequence tokens are banned whatever the grammars allow."""
        ...


class GrammarMasker:
    """For the grammars of one vocabulary, which has `size` tokens."""

    def __init__(self, size: int, end_ids: Sequence[int]) -> None:
        self._row_bytes, self._end_ids = 4 * -(-size // 32), end_ids
        self._most_threads = min(usable_threads(), _MOST_THREADS)
        self._executor = functools.cache(llguidance.LLExecutor)  # by its number of threads

    def masks(self, constraints: Sequence[Branching], vocab_size: int) -> list[np.ndarray | RequestError | None]:
        branches = [constraint.grammars for constraint in constraints]
        grammars = list(itertools.chain.from_iterable(branches))
        matchers = [grammar.matcher for grammar in grammars]
        bits = fitted(self._compute(matchers, [id(grammar.origin) for grammar in grammars]), vocab_size)
        has_failures = any(map(llguidance.LLMatcher.is_error, matchers))
        ends = np.array([token for token in self._end_ids if token < vocab_size], np.int64)
        allows_end = (bits[:, ends >> 3] >> (ends & 7) & 1).any(1).tolist()

        masks: list[np.ndarray | RequestError | None] = []
        first, endless = 0, None
        for constraint, own in zip(constraints, branches, strict=True):
            if not own:
                if endless is None:
                    endless = without(full_mask(vocab_size), ends)
                masks.append(None if constraint.may_end else endless)
            elif has_failures and (failed := [grammar for grammar in own if grammar.matcher.is_error()]):
                masks.append(failed[0].failure())
            elif len(own) == 1 and not allows_end[first]:
                masks.append(bits[first])
            else:
                mask = np.bitwise_or.reduce(bits[first : first + len(own)])
                masks.append(mask if constraint.may_end else without(mask, ends))
            first += len(own)
        return masks

    def _compute(self, matchers: list[llguidance.LLMatcher], origins: list[int]) -> np.ndarray:
        """Threads gain only on different grammars. Each takes a run of the jobs, so those of a grammar lie together."""
        bits = np.empty((len(matchers), self._row_bytes), np.uint8)
        if matchers:
            jobs = [(matchers[row], row) for row in sorted(range(len(origins)), key=origins.__getitem__)]
            threads = min(len(jobs) // max(Counter(origins).values()), self._most_threads)
            executor = self._executor(1 << threads.bit_length() - 1)  # a power of two, so that there are few pools
            executor.unsafe_compute_mask_ptr(jobs, bits.ctypes.data, self._row_bytes, len(bits))
        return bits
