"""When draft tokens are worth their time. The policy changes how fast tokens come, and never which.

Costs are measured as the engine runs, in plain steps: what the same sequences take for a token each, with no draft.
"""

_ALLOWANCE = 0.015  # of each step, for finding out whether drafts pay again
_MOST_SAVED = 6.0  # steps: enough to outlast a run of bad luck
_SMOOTHING = 0.1
_LEVELS = 8  # of the draft's confidence
_MEMORY = 50  # draft tokens at one level


class DraftPolicy:
    """An account of the steps that drafting has saved and cost, and the odds that a draft token is accepted."""

    def __init__(self) -> None:
        self.plain_seconds: float | None = None  # None until the running sequences have taken a plain step
        self.balance = _MOST_SAVED / 2
        self.pass_cost = 0.0  # of one pass of the draft model
        self.row_cost = 0.05  # of checking one draft token
        self._odds = {greedy: [(level + 1) / (_LEVELS + 1) for level in range(_LEVELS)] for greedy in (False, True)}
        self._usual_odds = 0.5

    def odds(self, confidence: float, *, greedy: bool) -> float:
        """The acceptance rate of the draft tokens to which the draft model gave about this probability."""
        return self._odds[greedy][_level(confidence)]

    def is_worth_checking(self, chance: float) -> bool:
        return chance > self.row_cost

    def is_worth_extending(self, chance: float) -> bool:
        """`chance` is that all the draft tokens so far are accepted."""
        return chance * self._usual_odds > self.pass_cost + self.row_cost

    def record_token(self, confidence: float, accepted: bool, *, greedy: bool) -> None:
        odds, level = self._odds[greedy], _level(confidence)
        odds[level] += (accepted - odds[level]) / _MEMORY
        self._usual_odds += (accepted - self._usual_odds) / _MEMORY

    def record_pass(self, cost: float) -> None:
        self.pass_cost += _SMOOTHING * (cost - self.pass_cost)

    def record_step(self, seconds: float, draft_seconds: float, checked: int, saved: float) -> None:
        """Enter a step that checked so many draft tokens, and gave `saved` further tokens to the average sequence."""
        plain = self.plain_seconds = self.plain_seconds or seconds
        extra = max(0.0, seconds / plain - 1) if checked else 0.0
        if checked:
            self.row_cost += _SMOOTHING * (extra / checked - self.row_cost)
        else:
            self.plain_seconds += _SMOOTHING * (seconds - plain) if seconds > plain else (seconds - plain) / 2
        self.balance = min(_MOST_SAVED, self.balance + _ALLOWANCE + saved - extra - draft_seconds / plain)


def _level(confidence: float) -> int:
    return min(_LEVELS - 1, int(confidence * _LEVELS))
