"""How often each token has come in each sequence with penalties, kept on the device from step to step.

A count is twice the times that the token was generated, plus 1 if the prompt has it. A step sends only the tokens that
are new. Draft tokens are never counted here, so nothing has to be taken back.

Nobody reports that a sequence has ended or was preempted. A newcomer takes the slot that was used longest ago, and a
sequence that has lost its slot is counted again from its tokens.
"""

from array import array
from collections import OrderedDict
from dataclasses import dataclass

import numpy as np
import torch

from tsllm.runners.transfers import upload
from tsllm.sampling.base import SampleRow

BYTES_PER_COUNT = 4


@dataclass(slots=True)
class _Slot:
    index: int
    num_tokens: int  # that are counted


class TokenCounts:
    def __init__(self) -> None:
        self.table = torch.empty((0, 0), dtype=torch.int32)  # [slots, vocabulary]
        self._slots: OrderedDict[int, _Slot] = OrderedDict()  # by sequence number, the least recently used first

    def reserve(self, sequences: int, vocab_size: int, device: torch.device) -> None:
        """Make room for so many sequences in a step. If the table must change, all are counted again."""
        table = self.table
        if sequences > len(table) or (vocab_size, device) != (table.shape[1], table.device):
            self.table = table = table.new_empty((0, 0))  # frees the old one first
            self._slots.clear()
            self.table = torch.empty((sequences, vocab_size), dtype=torch.int32, device=device)

    def update(self, sample_rows: list[SampleRow], like: torch.Tensor) -> dict[int, int]:
        """Count the new tokens of a step's rows that have penalties. Returns their slots, by sequence number."""
        rows = {row.generation.number: row for row in sample_rows if row.generation.has_penalties}
        vocab, slots = like.shape[1], self._slots
        self.reserve(max(1, len(rows)), vocab, like.device)
        for number in filter(slots.__contains__, rows):  # first, so that no newcomer takes their slots
            slots.move_to_end(number)
        places, found = [], {}
        for number, (_, generation, history, _) in rows.items():
            end = len(history) if history is generation.tokens else min(len(history), len(generation.tokens))
            if (slot := slots.get(number)) is None:
                index = len(slots) if len(slots) < len(self.table) else slots.popitem(last=False)[1].index
                slot = slots[number] = _Slot(index, end)
                self._count_all(index, history[:end], generation.num_prompt_tokens)
            while slot.num_tokens < end:
                places.append(slot.index * vocab + history[slot.num_tokens])
                slot.num_tokens += 1
            found[number] = slot.index
        if places:
            _add_generated(self.table.view(-1), upload(places, like.device, np.int64))
        return found

    def _count_all(self, index: int, tokens: "array[int]", num_prompt_tokens: int) -> None:
        ids = upload(tokens, self.table.device, np.int64)
        counts = self.table[index].zero_().index_fill_(0, ids[:num_prompt_tokens], 1)
        if len(tokens) > num_prompt_tokens:
            _add_generated(counts, ids[num_prompt_tokens:])


def _add_generated(counts: torch.Tensor, places: torch.Tensor) -> None:
    counts.index_add_(0, places, counts.new_full(places.shape, 2))
