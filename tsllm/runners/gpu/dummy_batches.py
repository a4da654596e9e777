"""Steps made up for the checks at load, over a few sequences with blocks and states of their own."""

from array import array
from collections.abc import Iterable, Iterator
from collections.abc import Sequence as Listed

import torch

from tsllm.native.abi import KV_BLOCK
from tsllm.runners.base import CacheSizes
from tsllm.scheduling.cache_specs import STATE
from tsllm.scheduling.sequence import Sequence, Span, Store


class DummyBatch:
    """Sequences of these lengths. Their blocks take turns, and run backwards."""

    def __init__(self, lengths: Listed[int], vocab: int, *, adapters: int = 0, has_states: bool = False) -> None:
        each = -(-max(lengths) // KV_BLOCK)
        blocks = self.num_blocks = each * len(lengths)
        self._has_states = has_states
        self.sequences = []
        for index, length in enumerate(lengths):
            # Special tokens, which some models treat apart, are at the ends of a vocabulary.
            sequence = Sequence(
                vocab // 8 + (31 * index + 7 * at * at + at) % (vocab // 2 or 1) for at in range(length)
            )
            sequence.use_blocks(reversed(range(index, blocks, len(lengths))))
            sequence.adapter = (index + 1) % (adapters + 1)
            self.sequences.append(sequence)

    def sizes(self, paged_groups: Iterable[str]) -> CacheSizes:
        """The caches that the sequences need."""
        return CacheSizes(dict.fromkeys(paged_groups, self.num_blocks) | {STATE: 2 * len(self.sequences)})

    def whole(self) -> list[Span]:
        """All of each sequence, in one step."""
        return [Span(sequence, 0, sequence.tokens, 1) for sequence in self.sequences]

    def steps(self, counts: Iterable[Listed[int]]) -> Iterator[list[Span]]:
        """For each step, the tokens that the first few sequences add. One that has ended starts again."""
        done, slots = [0] * len(self.sequences), [2 * index for index in range(len(self.sequences))]
        for own in counts:
            spans = []
            for index, count in enumerate(own):
                sequence = self.sequences[index]
                start = done[index] % len(sequence.tokens)
                if tokens := sequence.tokens[start : start + count]:
                    source = slots[index] if start else -1
                    slots[index] ^= len(tokens) > 1  # single tokens keep their slot, as they do when served
                    stores = (Store(len(tokens), slots[index]),) * self._has_states
                    spans.append(Span(sequence, start, tokens, 1, source, stores))
                    done[index] = start + len(tokens)
            yield spans


def with_stand_ins(spans: list[Span], device: torch.device) -> tuple[list[Span], torch.Tensor]:
    """The same step as the engine queues it: each single token stands for one that was sampled on the device."""
    sampled = torch.tensor([span.tokens[0] for span in spans], dtype=torch.int32, device=device)
    return [
        span._replace(tokens=array("i", [-1 - index])) if len(span.tokens) == 1 else span
        for index, span in enumerate(spans)
    ], sampled
