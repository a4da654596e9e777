"""What is added to a row of logits before sampling, in a form that is cheap to build and to send to a GPU.

A mask has a bit for each token, the lowest bit of each byte first. Its bits beyond the vocabulary are 0.
Entries are rows of two int32: a token's id, and the bits of the float32 that is added to its logit.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

_NO_ENTRIES = np.empty((0, 2), np.int32)
# For each byte of a mask, what it adds to its eight logits.
_ADDED = np.where(np.arange(256)[:, None] >> np.arange(8) & 1, np.float32(0), np.float32(-np.inf))

Amounts = tuple[np.ndarray, np.ndarray]  # ids, and what each gets


class Bias(NamedTuple):
    """Rows may share its arrays, so nobody may change them."""

    allowed: np.ndarray | None = None  # a mask; None allows every token
    entries: np.ndarray = _NO_ENTRIES  # with no id twice
    banned: Sequence[int] = ()

    def add_to(self, logits: np.ndarray) -> None:
        if self.allowed is not None:
            logits += _ADDED.take(self.allowed, 0).ravel()[: len(logits)]
        if len(self.entries):
            logits[self.entries[:, 0]] += amounts_of(self.entries)
        if self.banned:
            logits[list(self.banned)] = -np.inf

    def narrowed(self, width: int) -> "Bias":
        """For the logits of only the first so many tokens."""
        allowed = None if self.allowed is None else fitted(self.allowed.copy(), width)
        return Bias(allowed, self.entries[self.entries[:, 0] < width], [i for i in self.banned if i < width])


NO_BIAS = Bias()


class StandingBias:
    """The biases and bans that are the same for every token of a reply."""

    def __init__(self, vocab_size: int, allowed: np.ndarray | None, entries: np.ndarray) -> None:
        is_ban = amounts_of(entries) == -np.inf
        bans = entries[is_ban, 0]
        self._vocab_size, self._left, self._num_left = vocab_size, allowed, vocab_size
        if len(bans):
            self._left = without(full_mask(vocab_size) if allowed is None else allowed, bans)
        if self._left is not None:
            self._num_left = int(np.count_nonzero(np.unpackbits(self._left)))
        is_mask_smaller = allowed is not None or 2 * bans.nbytes > mask_bytes(vocab_size)
        if is_mask_smaller:
            self.bias = Bias(self._left, _NO_ENTRIES if is_ban.all() else entries[~is_ban])
        else:
            self.bias = Bias(None, entries) if len(entries) else NO_BIAS

    @classmethod
    def of(cls, vocab_size: int, allowed_ids: np.ndarray | None, amounts: Iterable[Amounts]) -> "StandingBias":
        allowed = None if allowed_ids is None else mask_of(allowed_ids, vocab_size)
        return cls(vocab_size, allowed, summed(_NO_ENTRIES, amounts))

    def plus(self, amounts: Iterable[Amounts]) -> "StandingBias":
        return StandingBias(self._vocab_size, self.bias.allowed, summed(self.bias.entries, amounts))

    def allows(self, token: int) -> bool:
        return self._left is None or bool(self._left[token >> 3] >> (token & 7) & 1)

    def leaves_any(self, mask: np.ndarray | None, banned: Sequence[int]) -> bool:
        """Whether some token may still come under this further mask and these further bans."""
        if mask is None and self._num_left > len(banned):
            return True
        left = both(mask, self._left)
        if left is None:
            left = full_mask(self._vocab_size)
        if (count := np.count_nonzero(left)) > len(banned):  # of bytes, of which a ban clears at most one
            return True
        octets = left.data
        if not any(octets[token >> 3] for token in banned):
            return bool(count)
        return bool(without(left, banned).any())


def summed(entries: np.ndarray, amounts: Iterable[Amounts]) -> np.ndarray:
    """The entries with these added in turn, in float32."""
    ids, values = zip((entries[:, 0], amounts_of(entries)), *amounts, strict=True)
    if len(ids) == 1:
        return entries
    distinct, places = np.unique(np.concatenate(ids), return_inverse=True)
    sums = np.zeros(len(distinct), np.float32)
    np.add.at(sums, places, np.concatenate(values, dtype=np.float32))
    return entries_of(distinct, sums)


def entries_of(ids: np.ndarray, amounts: np.ndarray) -> np.ndarray:
    return np.column_stack([ids.astype(np.int32), amounts.astype(np.float32).view(np.int32)])


def amounts_of(entries: np.ndarray) -> np.ndarray:
    return entries.view(np.float32)[:, 1]


def mask_bytes(vocab_size: int) -> int:
    return -(-vocab_size // 8)


def mask_of(ids: Sequence[int] | np.ndarray, vocab_size: int) -> np.ndarray:
    is_allowed = np.zeros(vocab_size, bool)
    is_allowed[np.asarray(ids, np.intp)] = True
    return np.packbits(is_allowed, bitorder="little")


def full_mask(vocab_size: int) -> np.ndarray:
    return fitted(np.full(mask_bytes(vocab_size), 255, np.uint8), vocab_size)


def fitted(masks: np.ndarray, vocab_size: int) -> np.ndarray:
    """Rows of bits of any length as masks, in the same memory where they are long enough."""
    if (missing := mask_bytes(vocab_size) - masks.shape[-1]) > 0:
        return np.pad(masks, [(0, 0)] * (masks.ndim - 1) + [(0, missing)])
    masks = masks[..., : mask_bytes(vocab_size)]
    masks[..., -1] &= 255 >> (-vocab_size % 8)
    return masks


def without(mask: np.ndarray, ids: Sequence[int] | np.ndarray) -> np.ndarray:
    mask = mask.copy()
    if len(ids) < 8:  # too few for numpy to pay
        octets = mask.data
        for token in map(int, ids):
            octets[token >> 3] &= ~(1 << (token & 7))
    else:
        tokens = np.asarray(ids)
        np.bitwise_and.at(mask, tokens >> 3, ~(1 << (tokens & 7)).astype(np.uint8))
    return mask


def both(first: np.ndarray | None, second: np.ndarray | None) -> np.ndarray | None:
    return second if first is None else first if second is None else first & second
