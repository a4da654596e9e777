"""One step on the GPU: views of its numbers, and the caches that it reads and writes."""

from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

import numpy as np
import torch

from tsllm.runners.base import CacheSizes
from tsllm.runners.details import Given
from tsllm.runners.gpu.device import GpuDevice
from tsllm.runners.gpu.inputs import Packer, StepShape
from tsllm.runners.gpu.kernels.attention import Tiles
from tsllm.runners.gpu.kernels.recurrent import Recurrence
from tsllm.runners.transfers import staged

_SPARE_PROGRAMS = 16  # for the tiles that prompts leave part empty


class Memory(NamedTuple):
    """What a block remembers, for each block or slot of a cache group."""

    group: str  # its name
    shape: tuple[int, ...]
    dtype: torch.dtype


Caches = Mapping[Hashable, torch.Tensor]


def allocate(gpu: GpuDevice, memories: Mapping[Hashable, Memory], sizes: CacheSizes) -> Caches:
    """Nothing is read that was not written, so they start as they come."""
    return {key: gpu.empty(sizes[each.group], *each.shape, dtype=each.dtype) for key, each in memories.items()}


class StepBuffers:
    """The memory through which every step's inputs reach the GPU."""

    def __init__(self, gpu: GpuDevice, packer: Packer, given_shape: tuple[int, int] | None) -> None:
        """`given_shape` is that of an image token's embeddings, in a model that takes images."""
        self.packer, bounds = packer, packer.bounds
        self.numbers = gpu.zeros(packer.capacity, dtype=torch.int32)
        self.sampled = gpu.zeros(bounds.logits, dtype=torch.int32)  # by the step before
        self.given = gpu.zeros(bounds.tokens, *given_shape) if given_shape else None

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in (self.numbers, self.sampled, self.given) if each is not None)

    def write(self, numbers: np.ndarray, given: list[Given]) -> None:
        """The copies wait in the GPU's queue for the step before, and the host does not."""
        self.numbers[: len(numbers)].copy_(staged(numbers, self.numbers.device), non_blocking=True)
        for rows, embeddings in given:
            assert self.given is not None
            self.given[rows] = staged(embeddings.copy(), self.given.device).to(self.given.device, non_blocking=True)

    def section(self, shape: StepShape, name: str) -> torch.Tensor | None:
        if not (place := self.packer.layout(shape)[0].get(name)):
            return None
        return self.numbers[place[0] : place[1]].view(place[2])


class GpuStep:
    """Made anew for each pass, since it also keeps what several layers would compute alike."""

    def __init__(self, buffers: StepBuffers, shape: StepShape, caches: Caches) -> None:
        packer = buffers.packer
        placed, fixed = packer.layout(shape)
        self.numbers: dict[str, torch.Tensor] = {name: buffers.section(shape, name) for name in placed}
        self.caches, self.sampled, self.adapted = caches, buffers.sampled, self.numbers.get("adapted")
        self.given = None if buffers.given is None else buffers.given[: shape.tokens]
        self.embeddings: torch.Tensor | None = None
        self.max_length = packer.bounds.length  # of a sequence, in any step
        chunks, chunk_tokens = self.numbers.get("chunks"), packer.needs.chunk_tokens
        programs = 0 if chunks is None else min(len(chunks) - 1, shape.tokens // chunk_tokens + _SPARE_PROGRAMS)
        lists = self.numbers["singles"], self.numbers["merges"], packer.split_tiles(shape)
        self.tiles = Tiles(buffers.numbers[fixed:], *lists, chunks, chunk_tokens, programs)
        self._shared: dict[Hashable, torch.Tensor] = {}

    @property
    def recurrence(self) -> Recurrence:
        return Recurrence(self.numbers["spans"], self.numbers["stores"])

    def once(self, key: Hashable, compute: Callable[[], torch.Tensor]) -> torch.Tensor:
        if key not in self._shared:
            self._shared[key] = compute()
        return self._shared[key]
