"""Judges an attention kernel on made-up keys, past its window and over as many splits as it has.

With a model's own weights, one key of thousands moves a result by less than rounding does. Here each head of each
token has one of four kinds of query. Two point at the keys on both sides of an edge of what the token may see, so a
key too many or too few changes the whole result. A flat one weighs all keys, and a sharp one reaches the soft cap.
"""

from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from tsllm.native.abi import KV_BLOCK, round_up
from tsllm.runners.bounds import rounding_bound
from tsllm.scheduling.sequence import Sequence, Span

_LONGEST = 8200  # keys: enough for the most splits of any kernel
_PAST_THE_WINDOW = 300
_EDGE_SCORE = 16.0
_SINK_SCORE = 5.0  # as heavy as some hundreds of a flat query's keys
_LEAST_SIZE = 0.005  # of a result; values have a size of 1
_KINDS = 4
_SHORT_CHUNKS = 18  # more tiles than a kernel has spare programs for

# The spans of a step and their queries, to the result. Both are [tokens, heads, size].
Attend = Callable[[list[Span], torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class ProbedAttention:
    heads: int
    kv_heads: int
    key_size: int
    value_size: int
    scale: float
    window: int
    softcap: float
    has_sinks: bool
    looks_ahead: bool = False
    radius: int = 0  # how far it looks ahead; 0 for any distance


class AttentionProbe:
    """The kernel must read `keys` and `values`, which are [blocks, KV_BLOCK, KV heads, size], and `sinks`."""

    def __init__(self, attention: ProbedAttention, dtype: torch.dtype, max_length: int, tile_tokens: int) -> None:
        """`tile_tokens` is the most that one tile of a prompt has."""
        self._attention, self._dtype, self._random = attention, dtype, torch.Generator().manual_seed(0)
        past = attention.window + _PAST_THE_WINDOW if attention.window < max_length else 0
        self.length = min(max_length, max(_LONGEST, past))
        size = round_up(self.length, KV_BLOCK), attention.kv_heads
        self._keys = (F.normalize(self._noise(*size, attention.key_size), dim=2) * attention.key_size**0.5).to(dtype)
        self._values = self._noise(*size, attention.value_size).to(dtype)
        table = torch.randperm(size[0] // KV_BLOCK, generator=self._random)
        self._table = array("i", table.tolist())
        self.keys, self.values = (x.unflatten(0, (-1, KV_BLOCK))[table.argsort()] for x in (self._keys, self._values))
        sinks = (_SINK_SCORE + self._noise(attention.heads) / 2).to(dtype).float()
        self.sinks = sinks if attention.has_sinks else None
        self.steps = [[self._span(*each) for each in step] for step in self._plan(tile_tokens)]

    def faults(self, attend: Attend) -> Iterator[str]:
        """Each says by how much the worst head of a step differs, and where."""
        for spans in self.steps:
            positions = torch.cat([span.position + torch.arange(len(span.tokens)) for span in spans])
            lasts = torch.tensor([last for span in spans for last in _last_seen(span)])
            lasts = lasts.minimum(positions + (self._attention.radius or self.length))
            for first_kind in range(0, _KINDS, self._attention.heads):
                queries = self._queries(positions, lasts, first_kind)
                got, expected = attend(spans, queries).float().cpu(), self._expected(queries, positions, lasts)
                sizes = expected.norm(dim=2).clamp(min=_LEAST_SIZE * expected.shape[2] ** 0.5)
                errors = ((got - expected).norm(dim=2) / sizes).nan_to_num(torch.inf, torch.inf).amax(1)
                if (error := errors.max()) > rounding_bound(self._dtype):
                    yield f"by {error:.1%} at position {positions[errors.argmax()]} of made-up keys"

    def _plan(self, tile_tokens: int) -> list[list[tuple[int, int]]]:
        """Each span's end and tokens. A token that is alone in its step gets the most splits."""
        end, edge = self.length, self._attention.window or self.length // 2
        singles = [(each, 1) for each in (1, KV_BLOCK, KV_BLOCK + 1, edge, edge + 1, end - 1, end)]
        longest = tile_tokens + 3 + self._attention.radius
        chunks = [(end, longest), (edge + 5, 11), *((2 + each, 2) for each in range(_SHORT_CHUNKS))]
        return [[(end, 1)], singles, [(end - 2, 1), *chunks, (3, 1)]]

    def _span(self, end: int, count: int) -> Span:
        end = max(1, min(end, self.length))
        sequence, start = Sequence(()), max(0, end - count)
        sequence.use_blocks(self._table)
        if self._attention.looks_ahead and end - start > 4:
            sequence.whole_runs = (range(start + 1, end - 1),)
        return Span(sequence, start, array("i", [0] * (end - start)), 0)

    def _queries(self, positions: torch.Tensor, lasts: torch.Tensor, first_kind: int) -> torch.Tensor:
        own, rows = self._attention, torch.arange(len(positions))

        def toward(inside: torch.Tensor, outside: torch.Tensor) -> torch.Tensor:
            keys = sum(self._keys[each.clamp(0, len(self._keys) - 1)].float() for each in (inside, outside))
            return _EDGE_SCORE / own.key_size * torch.repeat_interleave(keys, own.heads // own.kv_heads, 1)

        firsts = self._first_seen(positions)
        flat = self._noise(len(rows), own.heads, own.key_size) / own.key_size**0.5
        kinds = [flat, toward(lasts, lasts + 1), toward(firsts, firsts - 1), flat * max(4, own.softcap / 2)]
        heads = torch.arange(own.heads)
        queries = torch.stack(kinds)[(first_kind + rows[:, None] + heads) % _KINDS, rows[:, None], heads]
        return (queries / own.scale).to(self._dtype)

    def _first_seen(self, positions: torch.Tensor) -> torch.Tensor:
        return (positions + 1 - (self._attention.window or self.length)).clamp(min=0)

    def _expected(self, queries: torch.Tensor, positions: torch.Tensor, lasts: torch.Tensor) -> torch.Tensor:
        own, places, results = self._attention, torch.arange(len(self._keys)), []
        hidden = (places < self._first_seen(positions)[:, None]) | (places > lasts[:, None])
        sinks = torch.full((own.heads,), -torch.inf) if self.sinks is None else self.sinks
        groups = zip(queries.chunk(own.kv_heads, 1), sinks.chunk(own.kv_heads), strict=True)
        for kv_head, (group, own_sinks) in enumerate(groups):
            scores = group.float() @ self._keys[:, kv_head].float().T * own.scale
            if own.softcap:
                scores = own.softcap * torch.tanh(scores / own.softcap)
            scores.masked_fill_(hidden[:, None], -torch.inf)
            total = scores.logsumexp(2).logaddexp(own_sinks)
            results.append((scores - total[..., None]).exp() @ self._values[:, kv_head].float())
        return torch.cat(results, 1)

    def _noise(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=self._random)


def _last_seen(span: Span) -> Iterator[int]:
    for position in range(span.position, span.position + len(span.tokens)):
        yield next((run.stop - 1 for run in span.sequence.whole_runs if position in run), position)
