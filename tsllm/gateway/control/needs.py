"""How much memory one worker of an archive needs."""

import math
from dataclasses import dataclass, replace

from tsllm.archive.ordinary import OrdinaryArchive
from tsllm.archive.reader import Archive
from tsllm.checkpoints.quantization import BITS
from tsllm.loading.estimate import PROCESS_BYTES
from tsllm.loading.memory import GPU_OTHER_BYTES, model_length
from tsllm.platform.devices import Gpu
from tsllm.settings import Settings

_BUSY_REQUEST_TOKENS = 4096  # a cache is ample if every slot can hold a request of this length
_LEAST_GPU_ACTIVATIONS = 1 << 30
_FLOAT_WIDTHS = {"float32": 4, "float16": 2, "bfloat16": 2}
_KV_WIDTHS = {"float32": 4, "float16": 2, "int16": 2, "int8": 1}
_WITH_SCALES = 1.25  # a cache of integers has a float for each key and each value


@dataclass(frozen=True)
class Need:
    """Bytes on the worker's device, for all of its ranks together."""

    settings: Settings
    fixed: int  # the process, the weights and the working memory
    least_cache: int = 0  # below which it does not load
    whole_cache: int = 0  # below which its context is shorter
    fair_cache: int = 0  # what it gets before any memory is kept back for other models
    ample_cache: int = 0  # what it can put to use
    context: int = 0  # tokens
    gpus: tuple[Gpu, ...] = ()  # that it may run on
    is_ordinary: bool = False

    @property
    def ranks(self) -> int:
        return self.settings.tensor_parallel_size

    @property
    def whole(self) -> int:
        return self.fixed + self.whole_cache

    @property
    def least(self) -> int:
        return self.fixed + self.least_cache

    def measured(self, nbytes: int) -> "Need":
        """An ordinary archive's need, once a worker has loaded it. Requests get a quarter more."""
        return replace(self, fixed=nbytes * 5 // 4) if self.is_ordinary and nbytes and not self.gpus else self


def need_of_ordinary(archive: OrdinaryArchive, settings: Settings, gpus: tuple[Gpu, ...]) -> Need:
    """A guess: a handler usually reads its weights whole, and then copies them into its model."""
    base = GPU_OTHER_BYTES if gpus else PROCESS_BYTES
    return Need(settings, base + 2 * sum(archive.files.sizes.values()), gpus=gpus, is_ordinary=True)


def need_of(archive: Archive, gpus: tuple[Gpu, ...]) -> Need:
    """From the footprint in its manifest, which is for a CPU and for the settings that it was built with."""
    settings, size = Settings.parse(archive.settings), archive.manifest.footprint
    ranks, length = settings.tensor_parallel_size, model_length(settings, size.max_positions)
    fixed = ranks * PROCESS_BYTES + size.weight_bytes + size.working_bytes
    if gpus:
        weights = size.weight_bytes
        if stored := _FLOAT_WIDTHS.get(archive.manifest.weights):
            weights = weights * _FLOAT_WIDTHS.get(settings.dtype, 2) // stored
        fixed = weights * 21 // 20 + ranks * (GPU_OTHER_BYTES + max(size.working_bytes, _LEAST_GPU_ACTIVATIONS))
    if asked := ranks * (settings.kv_cache_memory_bytes or 0):
        return Need(settings, fixed, asked, asked, asked, asked, length, gpus)
    growth = _cache_growth(archive, settings)
    counts = (1, min(length, _BUSY_REQUEST_TOKENS), length)
    block, busy, whole = (math.ceil(growth * size.cache_bytes(tokens)) for tokens in counts)
    least, ample = whole if settings.max_model_len else block, max(whole, settings.max_num_seqs * busy)
    return Need(settings, fixed, least, whole, min(max(whole, size.weight_bytes // 4), ample), ample, length, gpus)


def _cache_growth(archive: Archive, settings: Settings) -> float:
    """How many times larger the served cache is than the one in the footprint, at most."""
    built = Settings.parse({key: archive.manifest.settings.get(key) for key in ("kv_cache_dtype", "dtype")})
    if (settings.kv_cache_dtype, settings.dtype) == (built.kv_cache_dtype, built.dtype):
        return 1
    is_float32 = archive.manifest.weights not in BITS  # or may be, where a processor lacks bfloat16
    before = _KV_WIDTHS.get(built.kv_cache_dtype, 4 if archive.manifest.weights == "float32" else 2)
    return _KV_WIDTHS.get(settings.kv_cache_dtype, 4 if is_float32 else 2) / before * _WITH_SCALES
