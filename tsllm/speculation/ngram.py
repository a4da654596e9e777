"""Draft tokens by prompt lookup: what followed a sequence's last few tokens the time before."""

from array import array
from typing import NamedTuple

import numpy as np

MIN_MATCH = 3  # shorter matches are mostly chance
_MOST_CANDIDATES = 16  # the latest places with MIN_MATCH equal tokens, among which the longest match is taken
_LONG_MATCH = 12  # a longer one says no more about what follows


class Match(NamedTuple):
    length: int  # how many of the last tokens have occurred before; 0 if too few
    following: "array[int]"


def find(tokens: "array[int]", limit: int) -> Match:
    """At most `limit` following tokens, and no more than the match is long: a long match tends to go on."""
    length, end, enough = 0, 0, max(limit, _LONG_MATCH)
    for candidate in reversed(_candidates(tokens)):
        own = MIN_MATCH
        while own < min(enough, candidate) and tokens[candidate - own - 1] == tokens[-own - 1]:
            own += 1
        if own > length:
            length, end = own, candidate
        if length == enough:
            break
    count = min(length, limit)
    return Match(length, (tokens[end : end + count] * count)[:count])  # a match near the end is a loop, and goes round


def propose(tokens: "array[int]", limit: int) -> "array[int]":
    return find(tokens, limit).following


def _candidates(tokens: "array[int]") -> list[int]:
    """Where earlier occurrences of the last three tokens end. The tokens are compared in place, with no copy."""
    if len(tokens) <= MIN_MATCH:
        return []
    ids = np.frombuffer(tokens, np.int32)
    starts = (ids[2:-1] == tokens[-1]).nonzero()[0]
    if len(starts) > _MOST_CANDIDATES:
        starts = starts[(ids[starts] == tokens[-3]) & (ids[starts + 1] == tokens[-2])][-_MOST_CANDIDATES:]
    return [at + MIN_MATCH for at in starts.tolist() if tokens[at] == tokens[-3] and tokens[at + 1] == tokens[-2]]
