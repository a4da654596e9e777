"""Add, abort, step."""

from array import array
from typing import cast

import numpy as np

from tsllm.engine.generation import Generation
from tsllm.engine.logprobs import log_softmax, report
from tsllm.engine.sampler import Sampler, restrict
from tsllm.errors import RequestError
from tsllm.runners.base import Runner
from tsllm.scheduling import ngram
from tsllm.scheduling.scheduler import Scheduler
from tsllm.scheduling.sequence import Span

Draw = tuple[int, Generation, "array[int]"]


class Engine:
    """Belongs to one thread. Generations come from an Intake."""

    def __init__(self, runner: Runner, scheduler: Scheduler, sampler: Sampler, max_draft_tokens: int = 0) -> None:
        self.runner = runner
        self.scheduler = scheduler
        self._sampler = sampler
        self._max_draft_tokens = max_draft_tokens

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    def add(self, generation: Generation) -> None:
        self.scheduler.add(generation)

    def abort(self, generation: Generation, error: RequestError | None = None) -> None:
        if generation.finish_reason is None:
            generation.finish("error" if error else "abort", error)
            self.scheduler.remove(generation)

    def abort_all(self, error: RequestError | None = None) -> None:
        """Start afresh. A step that broke off may have published blocks that it never filled."""
        for sequence in [*self.scheduler.running, *self.scheduler.waiting]:
            if cast(Generation, sequence).finish_reason is None:
                cast(Generation, sequence).finish("error" if error else "abort", error)
            self.scheduler.remove(sequence)
        self.scheduler.pool.clear_cache()

    def step(self) -> list[Generation]:
        """Run one step, and return the generations that have new updates. After an exception, call abort_all."""
        if self._max_draft_tokens:
            self._draft()
        spans = self.scheduler.schedule()
        if not spans:
            return []
        logits = self.runner.run(spans)

        draws: list[Draw] = []
        raw: dict[int, np.ndarray] = {}  # log-probabilities by row, from before the logits were restricted
        updated = []
        row = 0
        for span in spans:
            generation = cast(Generation, span.sequence)
            try:
                own = self._draws(span, generation, logits, row, raw)
            except RequestError as error:
                own = []
                generation.finish("error", error)
            if own or generation.finish_reason:
                updated.append(generation)
            draws += own
            row += span.num_logits

        for (row, generation, history), token in zip(draws, self._sampler.sample(logits, draws), strict=True):
            # A draft's rows count only while each guess before them has come true.
            if generation.finish_reason is None and (history is generation.tokens or history == generation.tokens):
                self._accept(generation, token, raw.get(row))
        for generation in updated:
            if generation.finish_reason:
                self.scheduler.remove(generation)
        return updated

    def _draft(self) -> None:
        """Extra rows are nearly free only while a step waits on memory, so the running sequences share a few."""
        running = cast(list[Generation], self.scheduler.running)
        share = (self._max_draft_tokens + 1) // max(1, len(running)) - 1
        for generation in running:
            limit = min(share, generation.max_tokens - generation.num_output_tokens - 1)
            if limit > 0 and generation.num_output_tokens and not generation.constraint:
                generation.draft = ngram.propose(generation.tokens, limit)

    def _draws(
        self, span: Span, generation: Generation, logits: np.ndarray, first_row: int, raw: dict[int, np.ndarray]
    ) -> list[Draw]:
        """Score the rows that predict prompt tokens, and prepare the others for sampling."""
        params, tokens = generation.params, generation.tokens
        end = span.position + len(span.tokens)
        draws = []
        for row, predicted in enumerate(range(end - span.num_logits + 1, end + 1), first_row):
            if predicted < len(tokens):
                scores = log_softmax(logits[row])
                generation.prompt_logprobs.append(report(scores, tokens[predicted], params.prompt_logprobs or 0))
            elif generation.max_tokens == 0:
                generation.finish("length")
            else:
                if params.logprobs is not None or params.logprob_token_ids:
                    raw[row] = log_softmax(logits[row])
                if params.logit_bias or params.min_tokens or generation.constraint:
                    restrict(logits[row], generation, predicted - generation.num_prompt_tokens)
                guessed = span.tokens[len(tokens) - span.position : predicted - span.position]
                draws.append((row, generation, tokens + guessed if guessed else tokens))
        return draws

    @staticmethod
    def _accept(generation: Generation, token: int, logprobs: np.ndarray | None) -> None:
        params = generation.params
        try:
            if token < 0:
                raise RequestError(
                    "No token can be chosen: the options forbid them all, or the model's logits are not finite.",
                    status=500,
                )
            scored = (
                None if logprobs is None else report(logprobs, token, params.logprobs or 0, params.logprob_token_ids)
            )
            generation.emit(token, scored)
        except RequestError as error:
            generation.finish("error", error)
