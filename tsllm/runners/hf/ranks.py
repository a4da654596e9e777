"""Tensor parallelism's division of labour: rank 0 schedules, and the others run the same steps."""

from array import array
from collections.abc import Callable
from typing import NoReturn

from tsllm.runners.base import Runner, RunnerOutput
from tsllm.runners.process_group import Ranks, end_process
from tsllm.scheduling.sequence import Sequence, Span


class Leader:
    def __init__(self, runner: Runner, ranks: Ranks) -> None:
        self.vocab_size, self._runner, self._ranks = runner.vocab_size, runner, ranks

    def run(self, spans: list[Span]) -> RunnerOutput:
        numbers = array("i")
        for span in spans:
            numbers.extend((span.position, span.num_logits, len(span.tokens), len(span.sequence.blocks)))
            numbers += span.tokens + span.sequence.blocks
        try:
            self._ranks.send(numbers)
            return self._runner.run(spans)
        except Exception:
            end_process()


def follow(run: Callable[[list[Span]], object], ranks: Ranks) -> NoReturn:
    try:
        while True:
            numbers, spans, at = ranks.receive(), [], 0
            while at < len(numbers):
                position, num_logits, num_tokens, num_blocks = numbers[at : at + 4]
                tokens, sequence = numbers[at + 4 : at + 4 + num_tokens], Sequence(())
                at += 4 + num_tokens + num_blocks
                sequence.use_blocks(numbers[at - num_blocks : at])
                spans.append(Span(sequence, position, tokens, num_logits))
            run(spans)
    except Exception:
        end_process()
