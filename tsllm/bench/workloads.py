"""The requests of each workload."""

import random
from dataclasses import dataclass
from typing import NamedTuple

# After a space, each is one token in the common vocabularies.
_WORDS = (
    *("air", "answer", "bank", "bird", "body", "bridge", "car", "city", "class", "cloud", "color", "door", "dream"),
    *("earth", "field", "fire", "food", "forest", "friend", "game", "garden", "glass", "ground", "hill", "horse"),
    *("island", "king", "lake", "letter", "light", "market", "music", "paper", "plan", "rain", "river", "road"),
    *("season", "ship", "song", "stone", "street", "table", "tree", "village", "voice", "wall", "window"),
)


class Job(NamedTuple):
    prompt: str
    new_tokens: int


@dataclass(frozen=True)
class Workload:
    """Each client sends its next request as soon as its last is answered. Lengths are ranges, ends included."""

    clients: int
    requests: int
    prompt_words: tuple[int, int]
    new_tokens: tuple[int, int]
    headline: str  # the figure that matters
    shared_words: int = 0  # that every prompt starts with

    def jobs(self, seed: int) -> list[Job]:
        """The seed chooses the words, so that no round finds another's prompts cached. Lengths never change."""
        lengths, words = random.Random(1), random.Random(f"{self}{seed}")
        shared = words.choices(_WORDS, k=self.shared_words)
        sizes = [(lengths.randint(*self.prompt_words), lengths.randint(*self.new_tokens)) for _ in range(self.requests)]
        return [Job(" ".join(shared + words.choices(_WORDS, k=own)), new) for own, new in sizes]


WORKLOADS = {
    "single": Workload(1, 3, (32, 32), (128, 128), "output_tokens_per_s"),
    "chat": Workload(16, 32, (32, 224), (32, 96), "output_tokens_per_s"),
    "prefill": Workload(1, 3, (1024, 1024), (1, 1), "prompt_tokens_per_s"),
    "policy": Workload(8, 32, (16, 48), (1, 1), "requests_per_s", shared_words=1024),
    "long": Workload(1, 1, (4096, 4096), (128, 128), "output_tokens_per_s"),
}
STANDARD = ("single", "chat", "prefill", "policy")
