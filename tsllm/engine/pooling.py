"""The engine for models that give one vector for a text: it pools hidden states where the other samples logits."""

from typing import cast

import numpy as np

from tsllm.checkpoints.pooling.config import PoolingConfig
from tsllm.engine.engine import Engine
from tsllm.engine.generation import Generation
from tsllm.errors import RequestError
from tsllm.sampling.params import SamplingParams

_NO_SAMPLING = SamplingParams(max_tokens=0, seed=0)


class Pooling(Generation):
    """One text, or one pair, in the engine. Its tokens from `first` on are pooled, in one step or over several."""

    def __init__(self, tokens: list[int], model: PoolingConfig, first: int = 0, param: str = "input") -> None:
        super().__init__(tokens, _NO_SAMPLING, 0, frozenset(), None)
        self._model, self._param = model, param
        self._first = self.logits_from = (
            len(tokens) - 1 if model.modes == ("lasttoken",) else min(first, len(tokens) - 1)
        )
        self._parts: dict[str, np.ndarray] = {}  # by mode

    def add_states(self, states: np.ndarray, end: int) -> None:
        """The hidden states of the tokens before `end`. They are not kept."""
        for mode in set(self._model.modes):
            held = self._parts.get(mode)
            if mode == "cls":
                part = states[0].copy() if held is None else held
            elif mode == "lasttoken":
                part = states[-1].copy()
            elif mode == "max":
                part = states.max(0) if held is None else np.maximum(held, states.max(0))
            else:
                weighted = (
                    states * np.arange(end - len(states) + 1, end + 1)[:, None] if mode == "weightedmean" else states
                )
                part = weighted.sum(0, np.float64) + (0 if held is None else held)
            self._parts[mode] = part

    def vector(self) -> np.ndarray:
        """The result, in float32, once it has finished."""
        if self.error:
            raise self.error
        count, weights = len(self.tokens) - self._first, sum(range(self._first + 1, len(self.tokens) + 1))
        divisors = {"mean": count, "mean_sqrt_len_tokens": count**0.5, "weightedmean": weights}
        x = np.concatenate([self._parts[mode] / divisors.get(mode, 1) for mode in self._model.modes], dtype=np.float32)
        for layer in self._model.layers:
            x = layer(x)
        if not np.isfinite(x).all():
            message = f"The model's result for {self._param} is not finite: its weights may hold NaN or infinity."
            raise RequestError(message, status=500)
        return x


class PoolingEngine(Engine):
    """Takes Poolings, and no other generations."""

    def step(self) -> list[Generation]:
        spans = self.scheduler.schedule()
        if not spans:
            return self._fail_starved()
        if self.stats:
            self.stats.scheduled(cast(Pooling, span.sequence) for span in spans)
        states, row = self.runner.run(spans).hidden_states, 0
        finished: list[Generation] = []
        for span in spans:
            text = cast(Pooling, span.sequence)
            if span.num_logits:
                text.add_states(states[row : (row := row + span.num_logits)], span.position + len(span.tokens))
            if not text.gap:
                self._remove(text)
                text.finish("stop")
                finished.append(text)
        if self.stats:
            self.stats.updated(finished)
        return finished
