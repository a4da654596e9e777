"""N-gram draft tokens, for as far as they are likely to repay their rows."""

from tsllm.sampling.sequence import SampledSequence
from tsllm.speculation import ngram
from tsllm.speculation.draft_policy import DraftPolicy, Odds
from tsllm.speculation.drafter import Drafter, Limits, is_greedy, verdicts

# That a match goes on for one more token, by its length from the shortest up. They are only where learning starts.
_FIRST_ODDS = (0.4, 0.5, 0.6, 0.65, 0.7, 0.75, 0.8, 0.8, 0.85, 0.9)
_MEMORY = 20  # tokens at one length


class NgramDrafter(Drafter):
    """A match that is not drafted still shows, at no cost, whether its first token would have been accepted."""

    def __init__(self, policy: DraftPolicy) -> None:
        super().__init__(policy)
        self._odds = Odds(_FIRST_ODDS, _MEMORY)
        self._matches: list[tuple[SampledSequence, int, ngram.Match]] = []  # of this step, each with its position

    def _draft(self, limits: Limits, plain_seconds: float) -> float:
        self._matches = []
        for generation, limit in limits.items():
            match = ngram.find(generation.tokens, limit)
            if not match.length:
                continue
            self._matches.append((generation, len(generation.tokens), match))
            chance, gain, count = 1.0, 0.0, 0
            for length in range(match.length, match.length + len(match.following)):
                chance *= self._odds.of(length - ngram.MIN_MATCH, greedy=is_greedy(generation))
                if not self.policy.is_worth_checking(chance):
                    break
                gain, count = gain + self.policy.gain(chance), count + 1
            if gain > self._rival_gain():
                generation.draft = match.following[:count]
        return 1.0

    def _rival_gain(self) -> float:
        """The tokens that a generation may expect to gain from another source."""
        return 0.0

    def _learn(self) -> None:
        for generation, start, match in self._matches:
            for length, accepted in enumerate(verdicts(match.following, generation.tokens[start:]), match.length):
                self._odds.record(length - ngram.MIN_MATCH, accepted, greedy=is_greedy(generation))
        self._matches = []
