"""Adapters that come and go on a GPU.

A step without adapters has graphs of its own, which nothing here touches. The other graphs find each adapter's weights
through a table, so they stay right while adapters come and go. They are recorded again, each when it is next needed,
only if the launches change: for more adapters than the tables hold, another rank, or other matrices.
"""

import torch

from tsllm.checkpoints.lora import Changes
from tsllm.errors import ModelError, TsllmError
from tsllm.runners.adapters import num_parameters
from tsllm.runners.gpu.checks.adapters import new_adapter_faults
from tsllm.runners.gpu.packing import PackedChanges, pack_changes
from tsllm.runners.gpu.runner import GpuRunner

_LEAST_ROOM = 8  # adapters, once the tables must grow


class GpuAdapters:
    """The GPU runner's AdapterHost. A prepared adapter has an item for each of the model's products."""

    def __init__(self, runner: GpuRunner) -> None:
        self._runner, self._gpu, self._products = runner, runner.model.gpu, runner.model.parts.adaptable
        self._room = len(runner.model.parts.adapters)
        self._numbers = set(range(1, self._room + 1))

    def adapter_bytes(self, changes: Changes) -> int:
        """Of the whole adapter. A rank holds less where a matrix is divided."""
        return int(num_parameters(changes) * self._gpu.dtype.itemsize)

    def prepare_adapter(self, changes: Changes) -> list[PackedChanges | None]:
        """The check also compiles the kernels, so that no step has to wait for that."""
        self._gpu.activate()
        try:
            prepared = [pack_changes(self._gpu, changes, product.cuts) for product in self._products]
            packed = [(product.cuts, own) for product, own in zip(self._products, prepared, strict=True) if own]
            fault = next(new_adapter_faults(self._gpu, changes, packed), None)
        except torch.OutOfMemoryError as error:
            raise MemoryError(str(error)) from error
        except (TsllmError, OSError, MemoryError):
            raise
        except Exception as error:  # whatever Triton or the driver raises
            fault = f"its kernels fail with {type(error).__name__}: {' '.join(str(error).split())[:300]}"
        if fault:
            raise ModelError(f"On this GPU, {fault}.")
        return prepared

    def add_adapter(self, number: int, prepared: list[PackedChanges | None]) -> None:
        self._gpu.activate()
        before = [product.factors for product in self._products]
        room = self._room if number <= self._room else max(_LEAST_ROOM, 2 * number)
        try:
            for product, own in zip(self._products, prepared, strict=True):
                product.add(number, own, room)
        finally:
            if room != self._room or any(
                now.factors is not old for now, old in zip(self._products, before, strict=True)
            ):
                self._runner.forget_adapter_graphs()
            self._room = room
        self._numbers.add(number)
        self._runner.packer.adapters = room

    def remove_adapter(self, number: int) -> None:
        """A step that is still queued keeps its weights, since freed memory is used again only by later work."""
        self._gpu.activate()
        for product in self._products:
            product.remove(number)
        self._numbers.discard(number)
        self._runner.packer.adapters = self._room if self._numbers else 0
