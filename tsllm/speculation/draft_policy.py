"""When draft tokens are worth their time. The policy changes how fast tokens come, and never which.

Costs are measured as the engine runs, in plain steps: what the same sequences take for a token each, with no draft.
"""

import math
from collections import Counter
from collections.abc import Iterable

_ALLOWANCE = 0.01  # of each step, for finding out whether drafts pay again
_MOST_SAVED = 6.0  # steps: enough to outlast a run of bad luck
_SMOOTHING = 0.1
_LEVELS = 8  # of the draft's confidence
_MEMORY = 50  # draft tokens at one level
_FIRST_WEIGHT = 4  # tokens that the rates count as, before any is seen
_USUAL_ROW_COST = 0.05  # steps
_FORGETTING = 0.004  # of a higher row cost, in each step that does not measure it


class Odds:
    """The recent acceptance rates of draft tokens, by their level, apart for greedy and for sampling requests."""

    def __init__(self, first_rates: Iterable[float], memory: int) -> None:
        rates = list(first_rates)
        self._rates, self._memory = {False: rates, True: rates.copy()}, memory
        self._seen: Counter[tuple[bool, int]] = Counter()

    def of(self, level: int, *, greedy: bool) -> float:
        rates = self._rates[greedy]
        return rates[min(level, len(rates) - 1)]

    def record(self, level: int, accepted: bool, *, greedy: bool) -> None:
        rates = self._rates[greedy]
        level = min(level, len(rates) - 1)
        self._seen[greedy, level] += 1
        rates[level] += (accepted - rates[level]) / min(self._memory, _FIRST_WEIGHT + self._seen[greedy, level])


class RowCost:
    """What one further row adds to a step of so many sequences, in the time that one of their tokens takes.

    It is small while a step waits on memory. It nears 1 where a row brings experts of its own, or the cores are busy.
    """

    def __init__(self, sequences: int) -> None:
        self.value = self._usual = _USUAL_ROW_COST * sequences
        self._measurements = 0.0  # recent ones

    def record(self, cost: float) -> None:
        self._measurements += 1 - _SMOOTHING * self._measurements
        self.value += (cost - self.value) / self._measurements

    def forget(self) -> None:
        """A cost that stops all drafts is never measured again, though it may have come from a busy host."""
        self.value -= _FORGETTING * max(0.0, self.value - self._usual)
        self._measurements -= _SMOOTHING * self._measurements


class DraftPolicy:
    """An account of the steps that drafting has saved and cost, and the odds that a draft token is accepted."""

    def __init__(self, *, recomputes: bool = False) -> None:
        """`recomputes` is for a model with recurrent layers, in which an accepted token takes a second row."""
        self.plain_seconds: float | None = None  # None until the running sequences have taken a plain step
        self.balance = _MOST_SAVED / 2
        self.pass_cost = 0.0  # of one pass of the draft model or the prediction head
        self.usual_odds = 0.5  # of their draft tokens
        self._odds = Odds(((level + 1) / (_LEVELS + 1) for level in range(_LEVELS)), _MEMORY)
        self._recomputes, self._sequences = recomputes, 1
        self._row_costs = {1: RowCost(1)}

    @property
    def row_cost(self) -> float:
        return self._row_costs[self._sequences].value

    def start_batch(self, sequences: int) -> None:
        self.plain_seconds, self._sequences = None, sequences
        self._row_costs.setdefault(sequences, RowCost(sequences))

    def odds(self, confidence: float, *, greedy: bool) -> float:
        """The acceptance rate of the draft tokens to which their source gave about this probability."""
        return self._odds.of(int(confidence * _LEVELS), greedy=greedy)

    def gain(self, chance: float) -> float:
        """The tokens that checking a draft token is expected to gain, less what its rows cost."""
        return chance - self.row_cost * (1 + chance * self._recomputes)

    def is_worth_checking(self, chance: float) -> bool:
        return self.gain(chance) > 0

    def is_worth_extending(self, chance: float) -> bool:
        """`chance` is that all the draft tokens so far are accepted."""
        return self.gain(chance * self.usual_odds) > self.pass_cost

    def record_token(self, confidence: float, accepted: bool, *, greedy: bool) -> None:
        self._odds.record(int(confidence * _LEVELS), accepted, greedy=greedy)
        self.usual_odds += (accepted - self.usual_odds) / _MEMORY

    def record_pass(self, cost: float) -> None:
        self.pass_cost = _followed(self.pass_cost, min(cost, 1.0))

    def record_step(self, seconds: float, draft_seconds: float, extra_rows: int, saved: float) -> None:
        """Enter a step that had so many rows more than a plain one, and gave the average sequence `saved` more tokens.

        No row costs more than a step of its own. Time beyond that went to another process, and is not held against it.
        """
        row_cost, extra = self._row_costs[self._sequences], 0.0
        if not extra_rows:
            plain = self.plain_seconds or seconds
            self.plain_seconds = _followed(plain, seconds)
            row_cost.forget()
        elif plain := self.plain_seconds or 0.0:
            extra = min(max(0.0, seconds / plain - 1), extra_rows)
            row_cost.record(extra * self._sequences / extra_rows)
        if plain:
            self.balance = min(_MOST_SAVED, self.balance + _ALLOWANCE + saved - extra - draft_seconds / plain)

    def rest(self, credit: float) -> int:
        """Returns the plain steps that it takes to pay off a debt beyond `credit`, and counts them as taken."""
        steps = max(0, math.ceil(-(self.balance + credit) / _ALLOWANCE))
        self.balance += steps * _ALLOWANCE
        return steps


def _followed(estimate: float, measured: float) -> float:
    """Other processes only ever add time, so a shorter measurement counts for more."""
    return estimate + (measured - estimate) * (_SMOOTHING if measured > estimate else 0.5)
