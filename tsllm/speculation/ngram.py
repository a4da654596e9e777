"""Draft tokens by prompt lookup: what followed a sequence's last few tokens the time before."""

from array import array

MIN_MATCH = 3  # shorter matches are mostly chance
_MATCH_LENGTHS = (8, MIN_MATCH)


def propose(tokens: "array[int]", limit: int) -> "array[int]":
    """At most `limit` draft tokens, and no more than the match is long: a long match tends to go on."""
    data, width = tokens.tobytes(), tokens.itemsize
    for length in _MATCH_LENGTHS:
        tail = data[-length * width :]
        at = data.rfind(tail, 0, len(data) - width)
        while at > 0 and at % width:  # the bytes of neighbouring ids
            at = data.rfind(tail, 0, at + len(tail) - 1)
        if at < 0:
            continue
        end = at // width + length
        while length < min(limit, end) and tokens[end - length - 1] == tokens[-length - 1]:
            length += 1
        count = min(length, limit)
        following = tokens[end : end + count]
        return (following * count)[:count]  # a match near the end is a loop, and goes round again
    return array("i")
