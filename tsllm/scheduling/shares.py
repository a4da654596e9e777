"""Who goes first: the rules that keep one request from holding up the others. Equals take turns."""

from collections import Counter
from collections.abc import Iterable

from tsllm.scheduling.sequence import Sequence

_MUCH_SHORTER = 4  # times; prompts of like length gain nothing by taking turns, and would share less of a prefix


def overtakes(sequence: Sequence, other: Sequence) -> bool:
    """Whether a sequence should get tokens while an older one is still reading its prompt."""
    if sequence.priority != other.priority:
        return sequence.priority < other.priority
    return sequence.request is not other.request and sequence.gap * _MUCH_SHORTER <= other.gap


def next_to_start(heads: Iterable[Sequence], held: Counter[object]) -> Sequence | None:
    """Of those with the best priority, the first whose request holds the fewest slots.

    `heads` has one sequence of each request, by priority. The search ends at the first request that holds no slot,
    so it passes no more requests than there are slots.
    """
    best: Sequence | None = None
    for sequence in heads:
        if best is None or (sequence.priority <= best.priority and held[sequence.request] < held[best.request]):
            best = sequence
        if not held[best.request] or sequence.priority > best.priority:
            break
    return best


def slot_for(newcomer: Sequence, running: list[Sequence]) -> Sequence | None:
    """The sequence that should give up its slot: the youngest of a request that would still hold no fewer."""
    held = Counter(sequence.request for sequence in running if sequence.priority >= newcomer.priority)
    if not held:
        return None
    ((request, most),) = held.most_common(1)
    if most < held[newcomer.request] + 2:
        return None
    return next(sequence for sequence in reversed(running) if sequence.request is request)
