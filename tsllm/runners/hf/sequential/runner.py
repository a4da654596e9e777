"""One forward for each sequence of a step, with the cache that the model makes for itself."""

import inspect
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

import torch

from tsllm.runners.base import RunnerOutput
from tsllm.runners.hf.modeling.decoder import Decoder
from tsllm.scheduling.sequence import Sequence, Span

_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


class Feeding(Enum):
    """How much a model's cache can be trusted with, from most to least."""

    CHUNKS = "prompts in chunks"
    WHOLE_PROMPT = "prompts whole"  # many recurrent layers continue rightly only by one token
    UNCACHED = "no cache, so every token costs the whole sequence"


@dataclass
class _State:
    length: int = 0
    cache: dict[str, Any] = field(default_factory=dict)  # under the keyword that the model takes it by


class SequentialRunner:
    """The scheduler's blocks only count its memory, and must not be shared: there is no prefix cache."""

    def __init__(self, decoder: Decoder, feeding: Feeding, attention: str, *, positions: bool) -> None:
        self.vocab_size, self.feeding = decoder.vocab_size, feeding
        self._decoder, self._positions = decoder, positions
        self._switch = decoder.architecture.rope_switch
        self._keywords = inspect.signature(decoder.model.forward).parameters
        self._states: dict[Sequence, _State] = {}
        decoder.use_attention(attention)

    def run(self, spans: list[Span]) -> RunnerOutput:
        self._states = {sequence: state for sequence, state in self._states.items() if sequence.blocks}
        with self._decoder.running(torch_threads=self._threads(spans)):
            rows = [logits for span in spans for logits in self._advance(span)]
            logits = torch.cat(rows) if rows else torch.empty((0, self.vocab_size), device=self._decoder.device)
        return RunnerOutput(logits)

    def cache_bytes(self, num_tokens: int) -> int:
        """What one sequence of this length holds."""
        state = _State()
        with self._decoder.running():
            self._feed(state, Sequence([self.vocab_size // 4] * num_tokens), num_tokens, 0)
        return _bytes_in(state.cache, set())

    def _threads(self, spans: list[Span]) -> int | None:
        """A prompt's attention and recurrences are torch's, and large enough to share out."""
        return self._decoder.placement.threads if any(len(span.tokens) > 1 for span in spans) else None

    def _advance(self, span: Span) -> list[torch.Tensor]:
        sequence, end = span.sequence, span.position + len(span.tokens)
        state = self._states.get(sequence) if span.position else None  # after a preemption it starts again
        if state is None or (self._switch and state.length <= self._switch < end):
            state = self._states[sequence] = _State()
        if self.feeding is not Feeding.CHUNKS and not span.num_logits:
            return []  # the rest of the prompt is still to come
        if self.feeding is Feeding.WHOLE_PROMPT and state.length:
            stops = range(state.length + 1, end + 1)
            return [self._feed(state, sequence, stop, int(stop > end - span.num_logits)) for stop in stops]
        return [self._feed(state, sequence, end, span.num_logits)]

    def _feed(self, state: _State, sequence: Sequence, end: int, num_logits: int) -> torch.Tensor:
        device, count = self._decoder.device, end - state.length
        options = {"use_cache": self.feeding is not Feeding.UNCACHED, **state.cache}
        if self._positions:
            options["position_ids"] = torch.arange(state.length, end, device=device)[None]
        self._decoder.spans = [Span(sequence, state.length, sequence.tokens[state.length : end], num_logits)]
        ids = torch.tensor(sequence.tokens[state.length : end].tolist(), device=device)
        logits, output = self._decoder(ids, torch.arange(count - max(1, num_logits), count, device=device), **options)
        if options["use_cache"]:
            name = next((name for name in _CACHE_NAMES if output.get(name) is not None), None)
            if name is None:
                raise TypeError("the model returns no cache")
            keyword = "cache" if "cache" in self._keywords else name
            state.length, state.cache = end, {keyword: output[name]}
        return logits[:num_logits]


def _bytes_in(value: Any, seen: set[int]) -> int:
    if id(value) in seen or isinstance(value, torch.nn.Module | type):
        return 0
    seen.add(id(value))
    if isinstance(value, torch.Tensor):
        return int(value.nbytes)
    if isinstance(value, list | tuple):
        return sum(_bytes_in(part, seen) for part in value)
    parts = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    return sum(_bytes_in(part, seen) for part in parts.values())
