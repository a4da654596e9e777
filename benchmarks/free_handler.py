"""The text handler with all of the GPU runner's work on the host, and a GPU that takes no time.

Only kernels are left out: the model, the two that sample, and the softmax for log-probabilities. All that the host
computes for them is real, and so is its copying of their inputs to where a GPU would fetch them.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from tsllm.checkpoints.folder import Checkpoint
from tsllm.engine.overlapped import OverlappedEngine
from tsllm.handlers import base, text
from tsllm.loading.loaded_model import LoadedModel
from tsllm.loading.loader import load_model
from tsllm.models.weights import DescribedWeights
from tsllm.native.abi import KV_BLOCK
from tsllm.runners import transfers
from tsllm.runners.base import CacheSizes, RunnerOutput
from tsllm.runners.gpu import step
from tsllm.runners.gpu.device import GpuDevice
from tsllm.runners.gpu.inputs import Bounds, StepShape
from tsllm.runners.gpu.model import GpuModel
from tsllm.runners.gpu.parts import Parts
from tsllm.runners.gpu.runner import GpuRunner
from tsllm.sampling import gpu_sampler, torch_sampler
from tsllm.sampling.params import MAX_LOGPROBS
from tsllm.scheduling.block_manager import BlockManager
from tsllm.scheduling.cache_specs import FULL, CacheSpec
from tsllm.scheduling.scheduler import Scheduler
from tsllm.settings import Settings

STREAMS, _TOKENS = 256, 8192


class _NoGpu(GpuDevice):
    def activate(self) -> None:
        pass


class _FreeRunner(GpuRunner):
    def finish(self, shape: StepShape, num_logits: int) -> RunnerOutput:
        return RunnerOutput(torch.empty(1).expand(num_logits, self.vocab_size))


def _leave_out_kernels() -> None:
    noise = torch.rand(STREAMS, 2 * MAX_LOGPROBS, dtype=torch.float64).argsort(1).double()
    stand_ins: dict[Any, dict[str, Any]] = {
        gpu_sampler: {
            "sample": lambda logits, requests, tokens: tokens.random_(1000, 20000),
            "adjust": lambda logits, requests, *lists: logits[: len(requests)],
        },
        torch_sampler: {"_logprobs": lambda logits, rows, ids, best: torch.cat([-ids, noise[: len(ids)]], 1)},
        transfers: {"staged": _staged},
        step: {"staged": _staged},
    }
    for module, functions in stand_ins.items():
        for name, function in functions.items():
            assert hasattr(module, name)
            setattr(module, name, function)


def _staged(values: np.ndarray, device: torch.device) -> torch.Tensor:
    """The copy that goes to pinned memory when there is a GPU."""
    return torch.from_numpy(values).clone()


def free_model(
    checkpoint: Checkpoint, settings: Settings, gpu: int | None = None, *, sampler: gpu_sampler.GpuSampler | None = None
) -> LoadedModel:
    """Its replies are ordinary words of the model's vocabulary."""
    torch.set_num_threads(1)
    loaded = load_model(checkpoint, settings, None)
    length, sampler = loaded.plan.max_model_len, sampler or gpu_sampler.GpuSampler()
    device = _NoGpu(torch.device("cpu"), torch.bfloat16, "none", 132, 227 << 10)
    model = GpuModel(Parts(device, DescribedWeights(checkpoint, None)))
    runner = _FreeRunner(model, Bounds(_TOKENS, STREAMS, STREAMS, length), CacheSizes())
    _leave_out_kernels()
    sampler.counts.reserve(STREAMS, runner.vocab_size, device.device)
    pool = BlockManager([CacheSpec(FULL, 1)], {FULL: STREAMS * -(-length // KV_BLOCK)}, KV_BLOCK)
    scheduler = Scheduler(pool, max_sequences=STREAMS, max_tokens=_TOKENS, max_logits=STREAMS)
    return replace(loaded, engine=OverlappedEngine(runner, scheduler, sampler))


class FreeHandler(text.TextHandler):
    def initialize(self, context: Any) -> None:
        base.load_model = free_model  # type: ignore[attr-defined,assignment]
        super().initialize(context)
