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

    def check_never_waits(self, work: Work) -> None:
        """Run the work, and raise if the host waits for the GPU in it.

        That is the usual reason for a capture to fail, and a failed capture can leave CUDA unusable.
        """
        mode = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("error")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode(mode)

    def new_graph_pool(self) -> None:
        """The graphs that are recorded from now on share their memory, so the largest should come first."""
        self._pool = torch.cuda.graph_pool_handle()

    def record(self, work: Work) -> Work:
        """Capture the work as a graph, without running it. The result replays it on what its tensors hold by then."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._pool, capture_error_mode="thread_local"):
            work()
        replay: Work = graph.replay
        return replay
