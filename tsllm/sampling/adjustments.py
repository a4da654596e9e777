"""The biases and penalties of some rows, packed for a device, and their effect in plain torch."""

import itertools
from array import array
from collections.abc import Sequence, Sized
from typing import Any, NamedTuple

import numpy as np
import torch

from tsllm.runners.transfers import upload, upload_joined
from tsllm.sampling.base import SampleRow
from tsllm.sampling.bias import NO_BIAS, amounts_of, mask_bytes

# Of a request. A mask or a slot of -1 is none. Each of the last three is a start and an end.
_ROW, _MASK, _SLOT = range(3)
_PENALTIES, _ENTRIES, _BANNED, _DRAFTS = slice(3, 6), slice(6, 8), slice(8, 10), slice(10, 12)


class Adjustments(NamedTuple):
    """As runners/gpu/kernels/adjusting.py reads them. What several rows share is here once."""

    requests: np.ndarray  # float64, one for each row
    masks: list[np.ndarray]
    entries: list[np.ndarray]
    tokens: "array[int]"  # banned ones, and draft tokens, which the counts lack

    @classmethod
    def of(cls, sample_rows: list[SampleRow], slots: dict[int, int]) -> "Adjustments":
        """`slots` is what TokenCounts.update gave. It works by columns, so a feature that no row has costs nothing."""
        rows, generations, histories, biases = zip(*sample_rows, strict=True)
        masks, lists, bans = zip(*[bias or NO_BIAS for bias in biases], strict=True)
        requests, tokens = np.zeros((len(rows), _DRAFTS.stop)), array("i")
        requests[:, _ROW], requests[:, _SLOT] = rows, -1
        distinct_masks, requests[:, _MASK] = _distinct(masks, None)
        distinct_lists, places = _distinct(lists, NO_BIAS.entries)
        if distinct_lists:
            requests[:, _ENTRIES] = _runs([*distinct_lists, ()])[places]
        if any(bans):
            requests[:, _BANNED] = _runs(bans)
            tokens.extend(itertools.chain.from_iterable(bans))
        if slots:
            requests[:, _SLOT] = [slots.get(each.number, -1) for each in generations]
            penalties = b"".join([each.draw_params.penalties for each in generations])
            requests[:, _PENALTIES] = np.frombuffer(penalties).reshape(-1, 3)
            for at in [at for at, each in enumerate(generations) if histories[at] is not each.tokens]:
                tokens += (drafts := histories[at][len(generations[at].tokens) :])
                requests[at, _DRAFTS] = len(tokens) - len(drafts), len(tokens)
        return cls(requests, distinct_masks, distinct_lists, tokens)


def _distinct(arrays: Sequence[Any], absent: Any) -> tuple[list[np.ndarray], list[int] | int]:
    """The different objects but for `absent`, and the place of each among them, or -1."""
    by_id = dict(zip(ids := list(map(id, arrays)), arrays, strict=True))
    by_id.pop(id(absent), None)
    if not by_id:
        return [], -1
    places = dict(zip(by_id, itertools.count())) | {id(absent): -1}
    return list(by_id.values()), list(map(places.__getitem__, ids))


def _runs(lists: Sequence[Sized]) -> np.ndarray:
    """Where each starts and ends once they are joined."""
    lengths = np.fromiter(map(len, lists), np.int64, len(lists))
    return np.column_stack([(ends := lengths.cumsum()) - lengths, ends])


def adjust_plainly(logits: torch.Tensor, adjustments: Adjustments, counts: torch.Tensor) -> torch.Tensor:
    """A copy of the rows in float32, with their biases and then their penalties."""
    (requests, masks, entries, _), tokens = adjustments, np.array(adjustments.tokens)
    device, vocab, whole = logits.device, logits.shape[1], requests.astype(np.int64)

    def indices(values: np.ndarray) -> torch.Tensor:
        return upload(values, device, np.int64)

    x = logits[indices(whole[:, _ROW])].float()
    if masks:
        octets = upload_joined(masks, device, torch.uint8).view(-1, mask_bytes(vocab))
        rows = np.flatnonzero(whole[:, _MASK] >= 0)
        bits = octets[indices(whole[rows, _MASK]), :, None] & upload(1 << np.arange(8), device, np.uint8)
        x.index_copy_(0, own := indices(rows), x[own].masked_fill_(bits.flatten(1)[:, :vocab] == 0, -torch.inf))
    if entries:
        rows, places = _spread(whole[:, _ENTRIES])
        listed = np.concatenate(entries)[places]
        x.view(-1).index_add_(0, indices(rows * vocab + listed[:, 0]), upload(amounts_of(listed).copy(), device))
    if len(penalized := np.flatnonzero(whole[:, _SLOT] >= 0)):
        seen, own = counts[indices(whole[penalized, _SLOT])], indices(penalized)
        rows, places = _spread(whole[penalized, _DRAFTS])
        seen.view(-1).index_add_(0, indices(rows * vocab + tokens[places]), seen.new_full(rows.shape, 2))
        x.index_copy_(0, own, _penalized(x[own], seen, upload(requests[penalized, _PENALTIES], device, np.float64)))
    rows, places = _spread(whole[:, _BANNED])
    if len(rows):
        x.view(-1).index_fill_(0, indices(rows * vocab + tokens[places]), -torch.inf)
    return x


def _spread(runs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For every place in some runs, each a start and an end: the number of its run, and the place."""
    lengths = runs[:, 1] - runs[:, 0]
    owners = np.arange(len(runs)).repeat(lengths)
    return owners, np.arange(len(owners)) + (runs[:, 1] - lengths.cumsum())[owners]


def _penalized(x: torch.Tensor, seen: torch.Tensor, penalties: torch.Tensor) -> torch.Tensor:
    """Repetition counts the prompt too; presence and frequency count only the output."""
    repetition, presence, frequency = penalties.T[..., None]
    factor, minus = repetition.float(), ((seen >> 1) * frequency + (seen > 1) * presence).float()
    return torch.where(seen > 0, torch.where(x > 0, x / factor, x * factor) - minus, x)
