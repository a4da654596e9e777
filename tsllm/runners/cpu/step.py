"""A step's spans, as the native core takes them."""

from array import array

from tsllm.native.abi import Step
from tsllm.scheduling.sequence import Span

FULL_GROUP, WINDOW_GROUP = 0, 1  # the order of a span's block tables


class NativeStep:
    """A tsllm_step, with the arrays that it points into."""

    def __init__(self, spans: list[Span], logits_address: int = 0, max_logits: int = 0) -> None:
        packed, tokens, tables, stores = self._arrays = array("i"), array("i"), array("i"), array("i")
        self.num_logits = 0
        for sequence, position, own_tokens, num_logits, state, own_stores in spans:
            table = len(tables), len(sequence.blocks)
            packed.extend((position, len(own_tokens), num_logits, *table, state, len(own_stores)))
            tokens += own_tokens
            tables += sequence.blocks
            tables += sequence.window_blocks
            for store in own_stores:
                stores.extend(store)
            self.num_logits += num_logits
        addresses = [each.buffer_info()[0] for each in self._arrays]
        self.fields = Step(
            *addresses, logits_address, len(spans), len(tokens), len(tables), len(stores) // 2, max_logits
        )
