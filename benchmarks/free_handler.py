"""The text handler with all of the GPU runner's work on the host, and a GPU that takes no time."""

from dataclasses import replace
from typing import Any

import torch

from tsllm.checkpoints.folder import Checkpoint
from tsllm.engine.overlapped import OverlappedEngine
from tsllm.handlers import base, text
from tsllm.loading.loaded_model import LoadedModel
from tsllm.loading.loader import load_model
from tsllm.models.weights import DescribedWeights
from tsllm.native.abi import KV_BLOCK
from tsllm.runners.base import CacheSizes, RunnerOutput
from tsllm.runners.gpu.device import GpuDevice
from tsllm.runners.gpu.inputs import Bounds, StepShape
from tsllm.runners.gpu.model import GpuModel
from tsllm.runners.gpu.parts import Parts
from tsllm.runners.gpu.runner import GpuRunner
from tsllm.sampling import gpu_sampler
from tsllm.scheduling.block_manager import BlockManager
from tsllm.scheduling.cache_specs import FULL, CacheSpec
from tsllm.scheduling.scheduler import Scheduler
from tsllm.settings import Settings

STREAMS, _TOKENS, _LENGTH = 256, 8192, 2048


class _NoGpu(GpuDevice):
    def activate(self) -> None:
        pass


class _FreeRunner(GpuRunner):
    def finish(self, shape: StepShape, num_logits: int) -> RunnerOutput:
        return RunnerOutput(torch.empty(1).expand(num_logits, self.vocab_size))


def free_model(checkpoint: Checkpoint, settings: Settings, gpu: int | None = None) -> LoadedModel:
    """Its replies are ordinary words of the model's vocabulary."""
    torch.set_num_threads(1)
    device = _NoGpu(torch.device("cpu"), torch.bfloat16, "none", 132, 227 << 10)
    model = GpuModel(Parts(device, DescribedWeights(checkpoint, None)))
    runner = _FreeRunner(model, Bounds(_TOKENS, STREAMS, STREAMS, _LENGTH), CacheSizes())
    gpu_sampler.sample = lambda logits, requests, tokens: tokens.random_(1000, 20000)  # type: ignore[attr-defined]
    pool = BlockManager([CacheSpec(FULL, 1)], {FULL: STREAMS * _LENGTH // KV_BLOCK}, KV_BLOCK)
    scheduler = Scheduler(pool, max_sequences=STREAMS, max_tokens=_TOKENS, max_logits=STREAMS)
    engine = OverlappedEngine(runner, scheduler, gpu_sampler.GpuSampler())
    return replace(load_model(checkpoint, settings, None), engine=engine)


class FreeHandler(text.TextHandler):
    def initialize(self, context: Any) -> None:
        base.load_model = free_model  # type: ignore[attr-defined,assignment]
        super().initialize(context)
