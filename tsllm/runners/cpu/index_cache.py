"""The paged keys of sparse attention's indexer. They share their block ids with the layer's keys and values."""

import mmap

import numpy as np

from tsllm.models.blocks import Indexer
from tsllm.native.abi import KV_BLOCK, round_up


def index_block_bytes(indexer: Indexer) -> int:
    """Always float32: the keys are a small part of a block, and their rounding would change what a query sees."""
    return KV_BLOCK // indexer.group_size * round_up(indexer.head_dim, 16) * 4


class IndexCache:
    """One layer's. A block costs nothing until it is written."""

    def __init__(self, indexer: Indexer, blocks: int) -> None:
        try:
            mapping = mmap.mmap(-1, blocks * index_block_bytes(indexer), mmap.MAP_PRIVATE)
        except OSError as error:
            raise MemoryError(error.strerror) from error
        self._blocks = np.frombuffer(mapping, np.uint8).reshape(blocks, -1)
        self.placed = {"cache": self._blocks.ctypes.data, "blocks": blocks}  # the fields of tsllm_indexer

    def blocks(self) -> np.ndarray:
        """Its memory, with a row of opaque bytes for each block."""
        return self._blocks
