"""The names of a sequence's blocks on disk: a chain of SHA-256 hashes over all that decides a block's bits."""

import hashlib
import threading
import time
from collections.abc import Callable

from tsllm.scheduling.sequence import Sequence

_NS_PER_BLOCK = 100


class Keys:
    """The engine's thread makes it, and only the disk's threads do the hashing.

    `identity` gives the digest of the model, with the sequence's adapter. The salt has the client's name in it.
    """

    def __init__(self, sequence: Sequence, block_size: int, identity: Callable[[], bytes]) -> None:
        self.has_room = True  # until the folder cannot take a block, after which the later ones would be of no use
        self._tokens, self._salt, self._images = sequence.tokens, sequence.cache_salt, sequence.mm_embeddings
        self._block_size, self._identity = block_size, identity
        self._started_ns = time.time_ns()
        self._chain: list[bytes] = []  # the root, and then a link for each block
        self._lock = threading.Lock()

    def of(self, group: str, index: int) -> bytes:
        with self._lock:
            if not self._chain:
                self._chain.append(hashlib.sha256(self._identity() + self._salt).digest())
            while len(self._chain) <= index + 1:
                self._chain.append(self._link(len(self._chain) - 1))
        return hashlib.sha256(self._chain[index + 1] + b"group " + group.encode()).digest()

    def used_ns(self, index: int) -> int:
        """A later block counts as a little older, so a prefix is evicted from its end."""
        return self._started_ns - index * _NS_PER_BLOCK

    def _link(self, index: int) -> bytes:
        """An image counts by its embeddings, which covers the tower's weights and the processor's options too."""
        start, end = index * self._block_size, (index + 1) * self._block_size
        link = hashlib.sha256(self._chain[index] + b"block " + self._tokens[start:end].tobytes())
        for image in self._images:
            if start <= image.start < end:
                link.update(repr((image.start, image.end, image.columns, image.embeddings.shape)).encode())
                link.update(image.embeddings)
        return link.digest()
