"""Running totals of an engine's work, with the meanings that vLLM's metrics have."""

import bisect
import time
from collections import Counter
from collections.abc import Iterable

from tsllm.engine.generation import Generation

_LONG = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 20.0, 40.0, 80.0, 160.0, 640.0, 2560.0)
_SHORT = (0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 40.0)


class Histogram:
    def __init__(self, bounds: tuple[float, ...]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)  # not cumulative; the last has no bound
        self.sum = 0.0

    def observe(self, seconds: float) -> None:
        self.counts[bisect.bisect_left(self.bounds, seconds)] += 1
        self.sum += seconds


class Stats:
    """The engine's thread writes them, and any other may read them."""

    def __init__(self) -> None:
        self.prompt_tokens = self.cached_tokens = self.generation_tokens = 0
        self.disk_tokens = 0  # those of the cached tokens that came from prefix_cache_dir
        self.draft_tokens = self.accepted_tokens = 0  # draft tokens that were checked, and those accepted
        self.finished = Counter(dict.fromkeys(("stop", "length", "abort", "error"), 0))
        self.first_token, self.between_tokens = Histogram(_LONG), Histogram(_SHORT)
        self.queue_time, self.latency = Histogram(_LONG), Histogram(_LONG)

    def scheduled(self, generations: Iterable[Generation]) -> None:
        for generation in generations:
            if generation.scheduled_time is None:
                generation.scheduled_time = time.monotonic()
                self.queue_time.observe(generation.scheduled_time - generation.arrived)

    def updated(self, generations: Iterable[Generation]) -> None:
        now = time.monotonic()
        for generation in generations:
            count = len(generation.tokens) - generation.num_prompt_tokens
            new = count - generation.num_counted_tokens
            if generation.num_counted_tokens and new:
                self.between_tokens.observe(now - generation.last_token_time)
            elif new or generation.finish_reason in ("length", "stop"):  # a prompt that is only scored or pooled
                generation.first_token_time = now
                self.first_token.observe(now - generation.arrived)
                if generation.counts_prompt:
                    self.prompt_tokens += generation.num_prompt_tokens
                    self.cached_tokens += generation.num_cached_tokens or 0
                    self.disk_tokens += generation.num_disk_tokens
            self.generation_tokens += new
            generation.num_counted_tokens, generation.last_token_time = count, now
            if generation.finish_reason:
                self.finished[generation.finish_reason] += 1
                self.latency.observe(now - generation.arrived)
