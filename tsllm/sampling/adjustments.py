"""The biases and penalties of some rows, packed for a device, and their effect in plain torch."""

from array import array
from typing import NamedTuple

import numpy as np
import torch

from tsllm.runners.transfers import upload, upload_joined
from tsllm.sampling.base import SampleRow
from tsllm.sampling.bias import ENTRY, NO_BIAS, mask_bytes

# Of a request. A mask or a slot of -1 is none. Each of the last three is a start and an end.
_ROW, _MASK, _SLOT, _PENALTIES, _ENTRIES, _BANNED, _DRAFTS = (
    0,
    1,
    2,
    slice(3, 6),
    slice(6, 8),
    slice(8, 10),
    slice(10, 12),
)
_NO_RUN = (0, 0)


class Adjustments(NamedTuple):
    """As runners/gpu/kernels/adjusting.py reads them. What several rows share is here once."""

    requests: np.ndarray  # float64, one for each row
    masks: list[np.ndarray]
    entries: np.ndarray
    tokens: "array[int]"  # banned ones, and draft tokens, which the counts lack

    @classmethod
    def of(cls, sample_rows: list[SampleRow], slots: dict[int, int]) -> "Adjustments":
        """`slots` is what TokenCounts.update gave for the step."""
        numbers: list[float] = []
        masks: list[np.ndarray] = []
        lists: list[np.ndarray] = []
        mask_places, runs, num_entries, tokens = {id(None): -1}, {id(NO_BIAS.entries): _NO_RUN}, 0, array("i")
        for row, generation, history, bias in sample_rows:
            allowed, entries, banned = bias or NO_BIAS
            if (mask := mask_places.get(id(allowed))) is None and allowed is not None:
                mask = mask_places[id(allowed)] = len(masks)
                masks.append(allowed)
            if (run := runs.get(id(entries))) is None:
                run = runs[id(entries)] = num_entries, (num_entries := num_entries + len(entries))
                lists.append(entries)
            bans = drafts = _NO_RUN
            if banned:
                tokens.extend(banned)
                bans = len(tokens) - len(banned), len(tokens)
            if (slot := slots.get(generation.number, -1)) >= 0 and history is not generation.tokens:
                tokens += (own := history[len(generation.tokens) :])
                drafts = len(tokens) - len(own), len(tokens)
            numbers += (row, mask or 0, slot, *generation.draw_params.penalties, *run, *bans, *drafts)
        requests = np.frombuffer(array("d", numbers)).reshape(len(sample_rows), -1)
        # Joining the bytes is many times as fast as joining arrays of records.
        return cls(requests, masks, np.frombuffer(bytearray().join(map(np.ndarray.tobytes, lists)), ENTRY), tokens)


def adjust_plainly(logits: torch.Tensor, adjustments: Adjustments, counts: torch.Tensor) -> torch.Tensor:
    """A copy of the rows in float32, with their biases and then their penalties."""
    (requests, masks, entries, _), tokens = adjustments, np.array(adjustments.tokens)
    device, vocab, whole = logits.device, logits.shape[1], requests.astype(np.int64)

    def indices(values: np.ndarray) -> torch.Tensor:
        return upload(values, device, np.int64)

    x = logits[indices(whole[:, _ROW])].float()
    if masks:
        octets = upload_joined(masks, device).view(-1, mask_bytes(vocab))
        rows = np.flatnonzero(whole[:, _MASK] >= 0)
        bits = octets[indices(whole[rows, _MASK]), :, None] & upload(1 << np.arange(8), device, np.uint8)
        x.index_copy_(0, own := indices(rows), x[own].masked_fill_(bits.flatten(1)[:, :vocab] == 0, -torch.inf))
    if len(entries):
        rows, places = _spread(whole[:, _ENTRIES])
        listed = entries[places]
        x.view(-1).index_add_(0, indices(rows * vocab + listed["id"]), upload(listed["amount"].copy(), device))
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
