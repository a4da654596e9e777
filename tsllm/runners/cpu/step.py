"""A step's spans, as the native core takes them."""

from array import array
from collections.abc import Sequence

import numpy as np

from tsllm.native.abi import StepFields
from tsllm.runners.details import given_embeddings, is_plain, token_details
from tsllm.scheduling.cache_specs import FULL
from tsllm.scheduling.sequence import Span


class NativeStep:
    """A tsllm_step, with the arrays that it points into. A span has a block table for each of `groups`, in order."""

    def __init__(self, spans: list[Span], groups: Sequence[str], logits_address: int = 0, max_logits: int = 0) -> None:
        packed, tokens, tables, stores = self._arrays = array("i"), array("i"), array("i"), array("i")
        self.num_logits = 0
        for sequence, position, own_tokens, num_logits, state, own_stores in spans:
            table = len(tables), len(sequence.block_tables[FULL])
            packed.extend((position, len(own_tokens), num_logits, *table, state, len(own_stores), sequence.adapter))
            tokens += own_tokens
            for group in groups:
                tables += sequence.block_tables[group]
            for store in own_stores:
                stores.extend(store)
            self.num_logits += num_logits
        addresses = [each.buffer_info()[0] for each in self._arrays]
        self.fields = StepFields(
            *addresses, logits_address, len(spans), len(tokens), len(tables), len(stores) // 2, max_logits
        )

    def add_details(self, spans: list[Span], hidden: int) -> None:
        if is_plain(spans):
            return
        details = self._details = token_details(spans)
        self.fields.details = details.ctypes.data
        for rows, given in given_embeddings(spans):
            parts = self.fields.embedding_parts = self.fields.embedding_parts or given.shape[1]
            if given.shape[1:] != (parts, hidden) or given.dtype != np.float32 or not given.flags.c_contiguous:
                raise ValueError(f"given embeddings are {given.dtype} {given.shape}, in a model of width {hidden}")
            details["embedding"][rows] = given.ctypes.data + given.strides[0] * np.arange(len(given))
