"""A choice of kernels and the threads that run them."""

import contextlib
import itertools
import logging
from array import array
from collections.abc import Iterator

from tsllm.errors import SettingsError
from tsllm.native.abi import FORMATS, NativeError, check, last_error, library, owned
from tsllm.platform.host import pins_threads, processors, usable_threads
from tsllm.utils.fallbacks import fall_back

logger = logging.getLogger(__name__)


def instruction_sets() -> list[str]:
    """The instruction sets that this processor runs, fastest first and "portable" last."""
    names = map(library().tsllm_instruction_set, itertools.count())
    return [name.decode() for name in itertools.takewhile(bool, names)]


class Runtime:
    """Kernels and a pool of threads. It takes one call at a time, and its threads sleep between calls."""

    def __init__(self, instruction_set: str | None = None, threads: int | None = None) -> None:
        self.instruction_set = instruction_set or instruction_sets()[0]
        self.threads = threads or usable_threads()
        made = library().tsllm_runtime_new(self.instruction_set.encode(), self.threads)
        self.handle = owned(self, made, library().tsllm_runtime_free)
        self.numa_nodes = self._place_threads() if self.threads > 1 else 1  # that its threads and weights span

    def _place_threads(self) -> int:
        if not (host := processors()):
            return 1
        cores, nodes = (array("i", column) for column in zip(*host, strict=True))
        addresses = cores.buffer_info()[0], nodes.buffer_info()[0]
        spanned: int = library().tsllm_place_threads(self.handle, *addresses, len(host), pins_threads())
        if spanned == 0:
            raise last_error()
        if spanned > 1:
            logger.info("%d threads and their weights span %d NUMA nodes.", self.threads, spanned)
        return spanned

    @classmethod
    def checked(cls, wanted: str, threads: int | None, formats: set[str], kv_format: str) -> "Runtime":
        """The wanted kernels, or the fastest for "auto", once they agree with the portable ones."""
        names = instruction_sets()
        if wanted not in ("auto", *names):
            raise SettingsError(f"instruction_set is {wanted}, but this processor runs only {', '.join(names)}.")
        candidates = names if wanted == "auto" else names[names.index(wanted) :]
        candidates.remove("portable")
        for name in candidates:
            runtime = cls(name, threads)
            try:
                for weight_format in formats:
                    runtime.check_against_portable(weight_format, kv_format)
            except NativeError as error:
                fall_back(logger, f"Falling back to slower kernels: {error}.")
            else:
                return runtime
        return cls("portable", threads)

    def limit_threads(self, count: int) -> None:
        """Use only so many of the threads from now on. Any thread may call it at any time, and no result changes."""
        library().tsllm_limit_threads(self.handle, min(count, self.threads))

    def check_against_portable(self, weight_format: str, kv_format: str) -> None:
        check(library().tsllm_self_check(self.handle, FORMATS[weight_format], FORMATS[kv_format]))

    def read_bandwidth(self, size: int) -> float:
        """Bytes a second that the threads read from a buffer of this size: the median of several passes."""
        rate: float = library().tsllm_read_bandwidth(self.handle, size)
        if rate == 0:
            raise last_error()
        return rate

    @contextlib.contextmanager
    def counting_tasks(self, most_jobs: int = 1 << 16) -> Iterator[list[int]]:
        """A list that afterwards has, for each job that the threads shared meanwhile, its number of tasks."""
        written, counts = array("i", [-1]) * most_jobs, list[int]()
        library().tsllm_count_tasks(self.handle, *written.buffer_info())
        try:
            yield counts
        finally:
            library().tsllm_count_tasks(self.handle, None, 0)
        counts += (count for count in written if count > 0)

    @property
    def scratch_bytes(self) -> int:
        """The most working memory that any call has needed so far."""
        return int(library().tsllm_scratch_bytes(self.handle))
