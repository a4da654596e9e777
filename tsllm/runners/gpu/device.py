"""What the runner must know of a GPU, and everything that it asks of CUDA itself."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import triton

Work = Callable[[], object]


@dataclass
class GpuDevice:
    """One GPU, and the dtype that activations have on it."""

    device: torch.device
    dtype: torch.dtype
    backend: str  # Triton's name for it: cuda or hip
    processors: int
    shared_bytes: int  # that one program may have
    fp8: torch.dtype | None = None  # that its tensor cores multiply
    _pool: Any = field(default=None, init=False)

    @classmethod
    def open(cls, index: int, dtype: str, fp8: str | None) -> "GpuDevice":
        torch.cuda.set_device(index)
        limits = triton.runtime.driver.active.utils.get_device_properties(index)
        return cls(
            torch.device("cuda", index),
            getattr(torch, dtype),
            "hip" if torch.version.hip else "cuda",
            limits["multiprocessor_count"],
            limits["max_shared_mem"],
            getattr(torch, fp8) if fp8 else None,
        )

    @property
    def has_large_tiles(self) -> bool:
        """From Hopper on, tensor cores read shared memory themselves, which spares the registers of an operand."""
        return self.shared_bytes > 200 << 10

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype or self.dtype, device=self.device)

    def zeros(self, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        return torch.zeros(shape, dtype=dtype or self.dtype, device=self.device)

    def activate(self) -> None:
        """Triton launches on the calling thread's device."""
        torch.cuda.set_device(self.device)

    def limit_memory(self, fraction: float) -> None:
        torch.cuda.set_per_process_memory_fraction(fraction, self.device)

    def peak_bytes(self, work: Work) -> int:
        """The most memory that the work takes beyond what is held already."""
        torch.cuda.reset_peak_memory_stats(self.device)
        before = torch.cuda.memory_allocated(self.device)
        work()
        peak = torch.cuda.max_memory_allocated(self.device) - before
        torch.cuda.empty_cache()
        return int(peak)

    def record(self, work: Work) -> Work:
        """What repeats the work as one graph, on what its tensors hold by then.

        The work must have run before, which compiles its kernels. Graphs share their memory, so the largest goes first.
        """
        self._pool = self._pool or torch.cuda.graph_pool_handle()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._pool, capture_error_mode="thread_local"):
            work()
        replay: Work = graph.replay
        return replay
