"""One request on its way through the engine: when it ends, and what its reader gets."""

import time
from collections import deque
from collections.abc import Callable

from tsllm.engine.outputs import Output, Update
from tsllm.errors import RequestError, naming_item
from tsllm.sampling.logprobs import Logprob
from tsllm.sampling.params import SamplingParams
from tsllm.sampling.rules import TokenRules
from tsllm.sampling.sequence import Constraint, SampledSequence
from tsllm.sampling.warpers import Warpers
from tsllm.text.parsers.markers import MarkedSpan, MarkerScanner
from tsllm.text.tokenizer.detokenizer import Detokenizer
from tsllm.text.tokenizer.tokenizer import Tokenizer


class Generation(SampledSequence):
    """A request in the engine, which alone writes it. One other thread may `take` its updates, and then read it."""

    def __init__(
        self,
        prompt: list[int],
        params: SamplingParams,
        max_tokens: int,
        stop_token_ids: frozenset[int],
        tokenizer: Tokenizer | None,
        constraint: Constraint | None = None,
        *,
        rules: TokenRules | None = None,
        warpers: Warpers | None = None,
        stop_strings: tuple[str, ...] = (),
    ) -> None:
        """`stop_strings` are the model's own, which end a reply as its end-of-sequence tokens do."""
        super().__init__(prompt, params, max_tokens, stop_token_ids, constraint, rules, warpers)
        self.prompt_logprobs: list[Logprob] = []
        self.finish_reason: str | None = None
        self.stop_string: str | None = None  # which of the request's stop strings ended it
        self.thinking: MarkedSpan | None = None  # in which stop strings do not count
        self.error: RequestError | None = None
        self.listener: Callable[[Update], None] | None = None  # told of each update, on the engine's thread
        self.wakes_reader = True  # when it ends; of many that end in order, only the last has to
        self.spend_token: Callable[[], None] | None = None  # raises RequestError once the request may have no more
        self.starts_text = False  # see start_text
        # For Stats.
        self.arrived = self.last_token_time = time.monotonic()
        self.scheduled_time: float | None = None
        self.first_token_time: float | None = None
        self.num_counted_tokens = 0
        self.counts_prompt = True  # a prompt with several choices counts once
        self._updates: deque[Update] = deque()
        stops = (*params.stop, *stop_strings)
        # Special tokens that stop strings name reach the scanner, and are dropped after it.
        named = tokenizer.special_tokens_in(stops) if tokenizer and params.skip_special_tokens else set()
        self._only_scanned = named - set(params.kept_special_tokens)
        kept = (*params.kept_special_tokens, *named)
        self._text = tokenizer and Detokenizer(tokenizer, params.skip_special_tokens, kept)
        self._stops = MarkerScanner(stops) if stops else None
        self._stop_endings = _endings(stop_strings, prompt, tokenizer) if stop_strings and tokenizer else []

    def start_text(self) -> None:
        """Its text is a reply of its own, and not the rest of the prompt: SentencePiece's first space is dropped."""
        self.starts_text = True
        if self._text:
            self._text.start_text()

    def emit(self, token_id: int, logprob: Logprob | None) -> None:
        if self.spend_token:
            self.spend_token()
        self.append(token_id)
        count = len(self.tokens) - self.num_prompt_tokens
        reason: str | None
        if token_id in self.stop_token_ids:
            is_forced = self.rules and count >= self.max_tokens and token_id == self.rules.forced_eos_token_id
            text, reason = "", "length" if is_forced and not self.constraint else "stop"
        else:
            text = self._text.push(token_id) if self._text else ""
            complete = False
            if self.constraint is not None:
                try:
                    complete = self.constraint.advance(token_id)
                except RequestError:
                    with naming_item(self.item):  # entering it for every token would cost as much as the grammar
                        raise
            reason = "stop" if complete else "length" if count >= self.max_tokens else None
        if reason and self._text:
            text += self._text.flush()
        if self._stops:
            text, reason = self._until_stop(self._stops, text, reason)
        self.finish_reason = reason
        self._publish(Update(token_id, text, logprob, reason))

    def _until_stop(self, stops: MarkerScanner, text: str, reason: str | None) -> tuple[str, str | None]:
        """Returns the text that is safe to send, and the finish reason, which is "stop" after a stop string."""
        found, endings = None, self._stop_endings
        self._stop_endings = [ending[len(text) :] for ending in endings if ending.startswith(text) and ending != text]
        if self.thinking and self.thinking.holds(text):
            text = stops.flush() + text
        elif self.num_output_tokens >= (self.params.min_tokens or 0):
            reason = "stop" if text.startswith(tuple(endings)) else reason
            text, found, _ = stops.push(text)
            if reason:
                text += stops.flush()
        for token in self._only_scanned:
            text = text.replace(token, "")
        if found is None:
            return text, reason
        self.stop_string = found if found in self.params.stop else None
        return text + found * self.params.include_stop_str_in_output, "stop"

    def finish(self, reason: str, error: RequestError | None = None) -> None:
        """End without another token."""
        if self.tokens[-1] < 0:  # the placeholder for a token that a GPU is still sampling
            self.tokens.pop()
        self.error, self.finish_reason = error, reason
        self._publish(Update(None, "", None, reason))

    def _publish(self, update: Update) -> None:
        if update.finish_reason:
            # They may be large, and the request's other choices may run for long.
            self.constraint = self.next_mask = self.standing_biases = None
        self._updates.append(update)
        if self.listener:
            self.listener(update)

    @property
    def has_updates(self) -> bool:
        return bool(self._updates)

    def take(self) -> list[Update]:
        return [self._updates.popleft() for _ in range(len(self._updates))]

    def output(self) -> Output:
        """The updates of a finished generation, joined."""
        if self.error:
            raise self.error
        updates = self.take()
        return Output(
            text="".join(update.text for update in updates),
            token_ids=[update.token_id for update in updates if update.token_id is not None],
            finish_reason=self.finish_reason,
            logprobs=[update.logprob for update in updates if update.logprob],
            prompt_token_ids=self.tokens[: self.num_prompt_tokens].tolist(),
            prompt_logprobs=self.prompt_logprobs,
            num_cached_tokens=self.num_cached_tokens or 0,
        )


def _endings(stop_strings: tuple[str, ...], prompt: list[int], tokenizer: Tokenizer) -> list[str]:
    """What is left of the stop strings that the prompt's end begins, which transformers counts too."""
    tail = b"".join(map(tokenizer.token_bytes, prompt[-4 * max(map(len, stop_strings)) :])).decode(errors="replace")
    return [stop[cut:] for stop in stop_strings for cut in range(1, len(stop)) if tail.endswith(stop[:cut])]
